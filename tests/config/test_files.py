import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeeper.config.files import MAX_FILE_BYTES, read_json5
from turnkeeper.errors import ConfigError

CLEAN = '{\n"gateway": {"port": 9000},\n"agents": {"defaults": {"instructions": "你好"}}\n}\n'


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("9000", "9000.0"),
        CLEAN.replace("9000", "9e3"),
        "// Mine\n{gateway: {port: 9000,}, /* and */ agents: {defaults: {instructions: '你好'}}}",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, text):
    config = load(text)
    assert (config.gateway.port, config.agents["main"].instructions) == (9000, "你好")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{\r\n é: '你好'\r\n  b: 2}", "line 3, column 3: not valid JSON5: expected a comma"),
        ("{\n a: 'hunter2\n}", "line 2, column 5: not valid JSON5: this string is not closed"),
        ("{\n a: hunter2}", "line 2, column 5: not valid JSON5: unexpected character"),
        ("{}\n}", "line 2, column 1: not valid JSON5: there is text after the end"),
        ("[" * 9999, "line 1, column 33: not valid JSON5: it is nested too deeply"),
    ],
    ids=range(5),
)
def test_a_syntax_error_names_file_line_and_column(refusal, text, expected):
    assert refusal(text) == f"openclaw.json, {expected}."


def test_a_syntax_error_does_not_carry_what_was_parsed(load):
    with pytest.raises(ConfigError) as caught:
        load("{token: 'hunter2',,}")
    assert caught.value.__context__ is None


def test_a_stray_character_is_located_wherever_it_is(tmp_path):
    @given(st.lists(st.text(), min_size=1, max_size=6), st.data())
    def check(texts, data):
        index = data.draw(st.integers(0, len(texts) - 1))
        lines = [f"{json.dumps(text, ensure_ascii=False)}," for text in texts]
        lines[index] += "@"
        (tmp_path / "f").write_bytes("\n".join(["[", *lines, "]"]).encode())
        with pytest.raises(ConfigError, match=f"line {index + 2}, column {len(lines[index])}:"):
            read_json5(tmp_path / "f")

    check()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b"[]", "expected an object"),
        (b"null", "expected an object"),
        ("{}".encode("utf-16"), "is not UTF-8"),
        (b" " * (MAX_FILE_BYTES + 1), "is larger than 4 MiB"),
    ],
    ids=range(5),
)
def test_a_file_that_holds_no_settings_is_not_read_as_the_defaults(
    refusal, tmp_path, content, expected
):
    (tmp_path / "openclaw.json").write_bytes(content)
    assert expected in refusal()


def test_a_broken_link_is_not_a_missing_file(refusal, tmp_path):
    (tmp_path / "openclaw.json").symlink_to("unmounted")
    assert refusal().startswith("Cannot read openclaw.json")


def test_includes_nest_join_their_lists_and_yield_to_siblings(load, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.json5").write_text(
        "{list: {$include: 'list.json5'}, defaults: {name: 'a'}}"
    )
    (tmp_path / "parts/list.json5").write_text("[{id: 'one'}]")
    (tmp_path / "b.json5").write_text("{list: [{id: 'two'}]}")
    config = load("{agents: {$include: ['parts/a.json5', 'b.json5'], defaults: {name: 'mine'}}}")
    assert [(agent.id, agent.name) for agent in config.agents.values()] == [
        ("one", "mine"),
        ("two", "mine"),
    ]


def test_a_wrong_value_is_blamed_on_the_included_file(refusal, tmp_path):
    (tmp_path / "g.json5").write_text("{port: -1}")
    assert refusal("{gateway: {$include: 'g.json5'}}").startswith("g.json5: port: expected")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("./openclaw.json", "openclaw.json includes itself."),
        ("gone.json5", "gone.json5 does not exist."),
        (5, "expected the path of a file, or a list of them."),
    ],
)
def test_a_bad_include_is_refused(refusal, name, expected):
    assert refusal({"cron": {"$include": name}}) == f"openclaw.json: cron.$include: {expected}"
