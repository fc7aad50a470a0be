import os
import zipfile
from functools import partial

import pytest
import trio

import turnkeeper
from tests.world import defaults, say, texts, until
from turnkeeper.admin.backup import archive
from turnkeeper.config.load import load_config
from turnkeeper.testing import ScriptedModel


@pytest.fixture
def file(shell, tmp_path):
    shell("chat", "--message", "Remember me.")
    (shell.state / "workspace").mkdir(exist_ok=True)
    (shell.state / "workspace/AGENTS.md").write_text("Be kind.")
    (shell.state / "workspace/link").symlink_to(tmp_path)
    with shell.gateway():
        assert shell.json("backup", tmp_path / "b.zip")["leftOut"] == ["workspace/link"]
    return tmp_path / "b.zip"


def test_a_backup_restores_private_files_with_their_ages_and_the_ledger(shell, file, tmp_path):
    new = tmp_path / "new"
    assert "Restored 1 session" in shell("restore", file, "--state-dir", new).stdout
    [transcript] = shell.folder.glob("*.jsonl")
    for original in (transcript, shell.state / "workspace/AGENTS.md"):
        copy = new / original.relative_to(shell.state)
        assert copy.read_bytes() == original.read_bytes()
        assert copy.stat().st_mtime_ns == original.stat().st_mtime_ns
    assert {path.stat().st_mode & 0o077 for path in (file, new, *new.rglob("*"))} == {0}
    assert shell.json("usage", "--state-dir", new) == shell.json("usage")
    shell("chat", "--message", "Who am I?", "--state-dir", new)
    assert "Remember me." in str(shell.provider.requests[-1])
    assert "Who am I?" not in transcript.read_text()


def test_sessions_on_another_volume_are_backed_up_and_other_links_are_named(shell, file, tmp_path):
    (shell.state / "agents").rename(tmp_path / "volume")
    (shell.state / "agents").symlink_to(tmp_path / "volume")
    (shell.state / "loop").symlink_to(shell.state)
    assert sorted(shell.json("backup", file)["leftOut"]) == ["loop", "workspace/link"]
    shell("restore", file, "--state-dir", tmp_path / "new")
    assert (
        "Remember me." in shell("sessions", "show", "main", "--state-dir", tmp_path / "new").stdout
    )


def test_nothing_is_overwritten_but_an_earlier_backup(shell, file, tmp_path):
    (other := tmp_path / "thesis.txt").write_text("Mine.")
    assert "is not a back-up" in shell("backup", other, code=2).stderr
    assert "outside the state" in shell("backup", shell.state / "b.zip", code=2).stderr
    assert "not an empty folder" in shell("restore", file, code=2).stderr
    shell("backup", file)
    assert sorted(os.listdir(tmp_path)) == ["b.zip", "state", "thesis.txt"]
    shell.configure(storage={"url": "postgresql://127.0.0.1:1/none"})
    assert "pg_dump" in shell("backup", file, code=2).stderr


def _escaping(data, path):
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path, "w") as target:
        for name, content in members.items():
            old, new = "workspace/AGENTS.md", "../../escaped"
            target.writestr(name.replace(old, new), content.replace(old.encode(), new.encode()))
    return path.read_bytes()


def _flipped(data, path):
    at = data.index(b"journal.sqlite") + 200
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("spoil", [lambda data, path: data[:-100], _flipped, _escaping])
def test_a_damaged_backup_restores_nothing(file, tmp_path, spoil):
    file.write_bytes(spoil(file.read_bytes(), file))
    with pytest.raises(turnkeeper.StorageError, match="Nothing was restored"):
        archive.restore(file, tmp_path / "new")
    assert [*(tmp_path / "new").glob("*"), *tmp_path.glob("escaped")] == []


@pytest.mark.parametrize("change", ["talk", "reset", "delete", "rotate", "erase"])
async def test_what_happens_during_a_backup_does_not_spoil_it(tmp_path, change):
    go, changed = trio.Event(), []

    async def held(request):
        await go.wait()
        return "re: two"

    model = ScriptedModel("re: one", held)
    config = defaults(compaction={"truncateAfterCompaction": True, "keepRecentTokens": 1})
    (state := tmp_path / "state").mkdir()
    (state / "a-first-file").touch()
    async with turnkeeper.open_runtime(state, models=[model], config=config) as runtime:
        session = runtime.session("chat")
        await say(session, one := "one " * 500)
        await session.send("two", idempotency_key="two")
        await session.send("three", idempotency_key="three")
        await until(lambda: len(model.requests) == 2)

        async def meanwhile():
            go.set()
            await say(session, "four")
            if change == "rotate":
                await say(session, "/compact")
                assert len(list(state.rglob("*.jsonl"))) == 2
            elif change != "talk":
                await getattr(session, change)()

        def on_progress(done, total):
            if not changed:
                changed.append(trio.from_thread.run(meanwhile))

        back_up = partial(archive.back_up, load_config(state), tmp_path / "b.zip", on_progress)
        await trio.to_thread.run_sync(back_up)

    archive.restore(tmp_path / "b.zip", tmp_path / "new")
    async with turnkeeper.open_runtime(tmp_path / "new", models=[ScriptedModel()]) as runtime:
        if change == "erase":  # The back-up has started again, without it.
            assert (await runtime.sessions()).total == 0
            return
        for text in ("two", "three"):
            assert (await (await runtime.find_run(text)).reply()).text == f"re: {text}"
        expected = [one, "re: one", "two", "re: two", "three", "re: three"]
        assert await texts(runtime.session("chat")) == expected
