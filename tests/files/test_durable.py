"""A power cut cannot be staged, so these tests watch what is synced before and after each rename."""

import os

import pytest

from ductile.files.durable import new_folder, replace_file, write_synced


@pytest.fixture
def synced(monkeypatch, tmp_path):
    """For each fsync, the inode, its size, and whether `tmp_path / "new"` existed by then."""
    calls = []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        calls.append((status.st_ino, status.st_size, (tmp_path / "new").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    return calls


def whole(path):
    return path.stat().st_ino, path.stat().st_size


def test_a_file_is_synced_whole_before_it_gets_its_name_and_its_folder_afterwards(synced, tmp_path):
    replace_file(tmp_path / "new", b"data")
    assert synced == [(*whole(tmp_path / "new"), False), (*whole(tmp_path), True)]


def test_all_of_a_folder_is_synced_before_it_gets_its_name_and_its_parent_afterwards(synced, tmp_path):
    with new_folder(new := tmp_path / "new") as partial:
        write_synced(partial / "inner/file", b"data")
    assert set(synced[:-1]) == {(*whole(path), False) for path in (new, new / "inner", new / "inner/file")}
    assert synced[-1] == (*whole(tmp_path), True)
