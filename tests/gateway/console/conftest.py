import pytest

from tests.gateway.console.stage import Stage, open_chromium


@pytest.fixture(scope="package")
def browser():
    with open_chromium() as browser:
        context = browser.new_context(viewport={"width": 1280, "height": 800})
        context.set_default_timeout(15_000)
        # The page polls every 1.5 s. Here it does so sooner, so that no test waits that long.
        context.add_init_script("{ const set = setInterval; setInterval = (f) => set(f, 300); }")
        yield context


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=15_000)
    return expect


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path / "state", instructions="Be brief.") as stage:
        yield stage


@pytest.fixture
def page(browser):
    """Any script error, breach of the policy or request to another host fails the test."""
    page, problems = browser.new_page(), []
    local = ("http://127.0.0.1:", "blob:")
    page.on("pageerror", problems.append)
    page.on("console", lambda m: "Content Security Policy" in m.text and problems.append(m.text))
    page.on("request", lambda r: r.url.startswith(local) or problems.append(r.url))
    yield page
    page.close()
    assert problems == []
