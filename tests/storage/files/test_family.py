import json
import os

import msgspec
import pytest

from turnkeeper.disk import Disk
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.lineage import FolderCache, family_files
from turnkeeper.storage.format.lines import OWNER

KEY = "agent:main:a"
RESET = ".reset.2027-01-01T23-07-32.009Z"


class Folder(Disk):
    listings = 0

    def __init__(self, state):
        super().__init__()
        self.layout = Layout(state)
        self.path = state / "agents/main/sessions"
        self.path.mkdir(parents=True)

    def names(self, folder):
        self.listings += 1
        return super().names(folder)

    def put(self, name, owner=KEY, parent=None, previous=None):
        lines = [{"type": "session", "version": 3, "parentSession": parent and f"/old/{parent}"}]
        if owner:
            data = {"sessionKey": owner, "previous": previous}
            lines.append({"type": "custom", "id": "o", "customType": OWNER, "data": data})
        (self.path / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    def family(self, *ids, cache=None, key=KEY, **fields):
        row = Row(ids[-1], usage_family_session_ids=ids if len(ids) > 1 else None, **fields)
        return [os.path.basename(path) for path in family_files(self, self.layout, key, row, cache)]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_archives_and_rotated_files_come_oldest_first(folder):
    folder.put("a.jsonl")
    folder.put(f"b.jsonl{RESET}", parent="a.jsonl")
    folder.put("c.jsonl")
    folder.put("d.jsonl", parent="c.jsonl")
    assert folder.family("b", "d") == ["a.jsonl", f"b.jsonl{RESET}", "c.jsonl", "d.jsonl"]


def test_a_topics_archive_is_found(folder):
    key = "agent:main:telegram:group:1:topic:42"
    folder.put(f"a-topic-42.jsonl{RESET}", key)
    assert folder.family("a", "b", key=key) == [f"a-topic-42.jsonl{RESET}"]


def test_archives_that_the_row_has_forgotten_are_reached_from_their_successors(folder):
    folder.put(f"a.jsonl{RESET}", owner=None)
    folder.put(f"b.jsonl{RESET}", previous="a.jsonl")
    folder.put("c.jsonl", previous="b.jsonl")
    assert folder.family("c") == [f"a.jsonl{RESET}", f"b.jsonl{RESET}", "c.jsonl"]


@pytest.mark.parametrize("parents_owner", ["agent:main:parent", None])
def test_a_forks_parent_is_not_its_past(folder, parents_owner):
    folder.put("p.jsonl", parents_owner)
    folder.put("a.jsonl", parent="p.jsonl")
    folder.put("b.jsonl", parent="a.jsonl")
    assert folder.family("b", parent_session_key="agent:main:parent") == ["a.jsonl", "b.jsonl"]


def test_another_keys_file_and_a_deleted_one_are_left_out_though_the_row_names_them(folder):
    folder.put("a.jsonl", "agent:main:other")
    folder.put("b.jsonl.deleted.2027-01-01T23-07-32.009Z")
    folder.put("c.jsonl")
    assert folder.family("a", "b", "c") == ["c.jsonl"]


def test_links_that_loop_or_make_no_sense_end_the_walk(folder):
    folder.put("a.jsonl", parent="b.jsonl", previous="\0.jsonl")
    folder.put("b.jsonl", parent="a.jsonl", previous="..")
    assert folder.family("b") == ["a.jsonl", "b.jsonl"]


def test_the_folder_is_listed_only_when_an_archive_is_new(folder):
    cache = FolderCache()
    folder.put(f"a.jsonl{RESET}")
    folder.put("b.jsonl")
    for _ in range(3):
        assert len(folder.family("gone", "lost", "a", "b", cache=cache)) == 2
    assert folder.listings == 1
    (folder.path / "b.jsonl").rename(folder.path / f"b.jsonl{RESET}")
    assert folder.family("a", "b", "c", cache=cache) == [f"a.jsonl{RESET}", f"b.jsonl{RESET}"]


def test_no_two_of_openclaws_sessions_share_a_file_and_none_is_left_over(shared):
    state = shared / "openclaw/fixtures/rotate"
    sessions = state / "agents/main/sessions"
    rows = msgspec.json.decode((sessions / "sessions.json").read_bytes(), type=dict[str, Row])
    families = {key: family_files(Disk(), Layout(state), key, row) for key, row in rows.items()}
    assert len(families["agent:main:manual"]) == 3
    assert len(families["agent:main:fork"]) == 1
    assert sorted(path for family in families.values() for path in family) == sorted(
        str(path) for path in sessions.glob("*.jsonl") if "trajectory" not in path.name
    )
