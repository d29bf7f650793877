"""Checkpoints, records and commands against a real S3 server."""

# ruff: noqa: F811

import pytest

import ductile
from ductile import History, InputError
from ductile.checkpoint.history import mark_unfinished
from ductile.files.durable import exists, locate, read_file, remove_file, replace_file, require_writable
from tests.checkpoint.conftest import originals, saved  # noqa: F401
from tests.checkpoint.scenario import files_of, load_and_train, train_and_save
from tests.s3 import s3, s3_server  # noqa: F401
from tests.toy import assert_same_bits


def test_ranks_save_the_same_files_as_on_a_disk_and_another_count_loads_them(ranks, s3, originals):
    unbroken = ranks.run(2, train_and_save, f"{s3.url}/saved")[0]
    assert s3.files("saved") == files_of(originals / "2")
    assert_same_bits(ranks.run(3, load_and_train, f"{s3.url}/saved")[-1], unbroken)


def test_a_small_file_is_never_read_stale(s3):
    location = locate(f"{s3.url}/run/") / "note"
    assert (str(location), location.name, location.parent) == (f"{s3.url}/run/note", "note", locate(f"{s3.url}/run"))
    assert (read_file(location), exists(location), exists(location.parent)) == (None, False, False)
    for data in (b"", b"ours"):
        replace_file(location, data)
        assert s3.get("run/note") == read_file(location) == data
    s3.put("run/note", b"another host's")
    assert (read_file(location), exists(location), exists(location.parent)) == (b"another host's", True, True)
    remove_file(location)
    remove_file(location)
    assert not exists(location)


def test_a_store_that_cannot_be_used_is_bad_input(s3, monkeypatch):
    require_writable(locate(f"{s3.url}/run"))
    require_writable(locate(s3.url))
    assert s3.names() == []
    with pytest.raises(InputError, match="s3://absent/run: its bucket does not exist"):
        require_writable(locate("s3://absent/run"))
    with pytest.raises(InputError, match="its bucket does not exist"):
        ductile.Checkpoint("s3://absent/run")
    with pytest.raises(InputError, match="run does not exist"):
        ductile.Checkpoint(f"{s3.url}/run")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match=r"Unable to locate credentials$"):
        require_writable(locate(f"{s3.url}/run"))


def test_the_history_deletes_only_what_ductile_wrote(s3, saved):
    history = History(f"{s3.url}/run")
    names = [f"run/checkpoints/{history.path(step).name}" for step in range(6)]
    for name in names:
        s3.upload(saved, name)
    theirs = [f"{names[0]}/attachments/mine.txt", f"{names[0]}/notes", "run/checkpoints/notes"]
    for key in theirs:
        s3.put(key, b"mine")
    for step in (2, 3, 4):
        mark_unfinished(history.path(step))
    s3.delete(f"{names[4]}/manifest.json")
    s3.delete(f"{names[5]}/manifest.json")
    assert history.all() == [history.path(step) for step in range(4)]
    assert history.set_aside(history.path(3), "damaged") == history.folder / f"{history.path(3).name}.damaged-1"
    assert s3.files(f"{names[3]}.damaged-1") == files_of(saved)
    history.prune(1)
    assert [s3.get(key) for key in theirs] == [b"mine"] * 3
    history.tidy()
    assert {key.split("/")[2] for key in s3.names()} == {
        name.split("/")[2]
        for name in (
            f"{names[0]}.incomplete-1",
            names[2],
            f"{names[3]}.damaged-1",
            f"{names[5]}.incomplete-1",
            theirs[2],
        )
    }
    assert s3.files(f"{names[0]}.incomplete-1") == {"attachments/mine.txt": b"mine", "notes": b"mine"}
    assert ductile.Checkpoint(f"{s3.url}/run").verify() == []
