"""Machines that differ from ours: an old SQLite, and a Mac's volume that has no full sync."""

import errno
import fcntl
import os
import sqlite3
import sys

import pytest

import turnkeeper
from turnkeeper.disk import Disk


async def test_an_old_sqlite_is_refused_with_the_version_that_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    with pytest.raises(turnkeeper.StorageError, match=r"needs SQLite 3\.35 .* has 3\.34\.1"):
        async with turnkeeper.open_runtime(tmp_path):
            pass


def sync_on_a_mac(folder, code):
    """Sync where the full sync fails with `code`. Returns how many plain syncs followed."""

    def refuse(fd, command):
        raise OSError(code, os.strerror(code))

    plain_syncs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", refuse)
        patch.setattr(os, "fsync", plain_syncs.append)
        Disk().sync_folder(str(folder))
    return len(plain_syncs)


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EINVAL, errno.ENOTTY])
def test_a_volume_with_no_full_sync_gets_a_plain_one(tmp_path, code):
    assert sync_on_a_mac(tmp_path, code) == 1


def test_a_full_sync_that_lost_data_is_not_covered_up(tmp_path):
    with pytest.raises(turnkeeper.StorageError):
        sync_on_a_mac(tmp_path, errno.EIO)
