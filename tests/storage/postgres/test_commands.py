import json

import pytest

from tests.cli.shell import MAIN, Shell
from tests.mock_provider import MockProvider

pytestmark = pytest.mark.postgres


@pytest.fixture
def shell(tmp_path, database):
    with MockProvider() as provider:
        shell = Shell(tmp_path / "state", provider)
        url = database.replace("turnkeeper@", "turnkeeper:hunter2@")
        (shell.state / "turnkeeper.json").write_text(json.dumps({"storage": {"url": url}}))
        shell("chat", stdin="my locker is 4711\n")
        shell.database = database
        yield shell


def test_the_commands_that_read_do_so_in_the_database(shell):
    assert shell.keys() == [MAIN]
    assert "re: my locker is 4711" in shell("sessions", "show", "main").stdout
    assert "4711" in shell("sessions", "search", "main", "locker").stdout
    assert shell.json("sessions", "cleanup", "--dry-run")["beforeCount"] == 1
    assert not shell.folder.exists()


def test_status_names_the_database_without_its_password_and_finds_the_gateway(shell):
    with shell.gateway() as url:
        shown = shell("status").stdout + shell("status", "--json").stdout
    assert (url in shown, "postgresql://127.0.0.1:" in shown) == (True, True)
    assert "hunter2" not in shown
    assert "not running" not in shell("status").stdout  # Others may be, on other machines.


def test_the_doctor_looks_in_the_database_and_keeps_its_password(shell):
    shown = shell("doctor").stdout
    assert ("in the schema turnkeeper" in shown, "hunter2" in shown) == (True, False)
    other = shell.database.rpartition("/")[0] + "/missing"
    assert '"missing" does not exist' in shell("doctor", "--database", other, code=1).stdout


def test_the_doctor_does_not_guess_the_schema_of_a_config_that_it_cannot_read(shell):
    (shell.state / "turnkeeper.json").write_text('{storage: {schema: "staging"')
    shown = shell("doctor", "--database", shell.database, code=1).stdout
    assert ("once the config loads" in shown, "in the schema" in shown) == (True, False)


def test_an_empty_url_does_not_quietly_select_files(shell):
    assert "it is empty" in shell("gateway", "--database", "", code=2).output
