"""The API reference is current and complete, and every link of the manual leads somewhere."""

import ast
import builtins
import inspect
import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import turnkeeper
from tools import api_reference
from turnkeeper import client, testing

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")])


@pytest.fixture(scope="module")
def items():
    tops = [item for items in api_reference.topics().values() for item in items]
    return [each for item in tops for each in (item, *item.members)]


@pytest.fixture(scope="module")
def functions(items):
    return [i for i in items if isinstance(i.node, api_reference.Function) and not i.is_property]


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.page(), "Run `python -m tools.reference`"


def test_every_public_name_is_in_the_reference_with_a_docstring(items):
    described = {item.thing for item in items}
    for module in (turnkeeper, turnkeeper.cron, turnkeeper.events, client, testing):
        things = filter(callable, (getattr(module, name) for name in module.__all__))
        assert set(map(inspect.unwrap, things)) - described == set()
    assert [item.name for item in items if not item.doc] == []


def test_a_docstring_names_every_parameter_and_no_other(functions):
    for item in functions:
        unnamed = [name for name in item.parameters if not re.search(rf"\b{name}[:`]", item.doc)]
        assert unnamed == [], item.name
        if not item.node.args.kwarg:
            assert set(section(item.doc, "Args")) <= set(item.parameters), item.name


def test_a_docstring_gives_the_result(functions):
    for item in functions:
        gives_nothing = re.fullmatch(r"None|\w+\[None\]", ast.unparse(item.node.returns))
        assert gives_nothing or re.search(r"(?i)\b(return|yield)", item.doc), item.name


def test_a_docstring_names_the_errors_that_its_body_raises_and_users_can_import_them(functions):
    for item in functions:
        raises = [each for each in ast.walk(item.node) if isinstance(each, ast.Raise)]
        raised = re.findall(r"raise (\w+Error)", " ".join(map(ast.unparse, raises)))
        assert [name for name in raised if name not in item.doc] == [], item.name
        for name in section(item.doc, "Raises"):
            assert any(hasattr(home, name) for home in (turnkeeper, client, builtins)), item.name


def section(doc, heading):
    """The names that a section such as `Args:` lists."""
    body = doc.partition(f"{heading}:\n")[2].partition("\n\n")[0]
    return re.findall(r"^    \**(\w+):", body, re.M)


@cache
def anchors_and_links(page):
    tokens, anchors, links = MarkdownIt().enable("table").parse(page.read_text()), Counter(), []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if before and before.type == "heading_open":
            anchors[re.sub(r"[^\w -]", "", token.content).lower().replace(" ", "-")] += 1
        links += [each.attrGet("href") or each.attrGet("src") for each in token.children or ()]
    numbered = {f"{anchor}-{n}" for anchor, count in anchors.items() for n in range(1, count)}
    return {"", *anchors, *numbered}, [link for link in links if link and "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for link in anchors_and_links(page)[1]:
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_and_links(target)[0], link


def test_the_readme_lists_every_page():
    linked = {link.partition("#")[0] for link in anchors_and_links(ROOT / "README.md")[1]}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - linked == set()
