import re

from tests.gateway.pages import fetch
from tests.gateway.peers import serving
from turnkeeper.server.console import files


async def test_the_page_and_all_that_it_names_are_served_under_a_strict_policy(world):
    async with serving(world) as site:
        page = await fetch(site, "/")
        named = {f"/{path}" for path in re.findall(r'(?:src|href)="([^#"]+)"', page.text)}
        assert named < set(files())
        for response in [await fetch(site, path) for path in files()]:
            policy = response.headers["Content-Security-Policy"]
            assert response.status == 200
            assert policy.startswith("default-src 'none'")
            assert not re.search(r"unsafe|\*|http|data:", policy)


async def test_no_other_file_is_served(world):
    async with serving(world) as site:
        for path in (
            "/console/__init__.py",
            "/console/../http.py",
            "/console/",
            "/console/wire.d.ts",
        ):
            assert (await fetch(site, path)).status == 404


async def test_the_console_can_be_turned_off(world):
    async with serving(world, {"gateway": {"controlUi": {"enabled": False}}}) as site:
        assert {(await fetch(site, path)).status for path in files()} == {404}
        assert (await fetch(site, "/readyz")).status == 200
