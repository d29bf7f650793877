import concurrent.futures
import errno
import fcntl
import os
import threading
import time
from pathlib import Path

import pytest

from ductile import DamagedError, InputError
from ductile.data import corpus
from ductile.data.readers import locate
from tests.data.support import jsonl, shown


def test_a_file_is_tokenised_again_only_when_its_content_its_settings_or_the_tokenizer_change(prepared):
    first = shown(prepared())
    prepared.path = prepared.path.rename(prepared.path.with_name("moved.jsonl"))
    assert (shown(prepared()), prepared.loads) == (first, 1)
    prepared.path.write_text(prepared.path.read_text().replace("two", "six"))
    assert (shown(prepared())[1], prepared.loads) == ("<s>⟦six</s>⟧", 2)
    assert (len(prepared(max_length=3).rows), prepared.loads) == (4, 3)
    prepared(digest="another tokenizer")
    assert prepared.loads == 4


def test_a_resume_does_not_read_an_unchanged_file_and_notices_an_edit_of_the_same_size(prepared, monkeypatch):
    monkeypatch.setattr(locate, "_SETTLED_SECONDS", 0)
    first = shown(prepared())
    with monkeypatch.context() as unreadable:
        unreadable.delattr(locate.DataFile, "open")
        assert shown(prepared()) == first
    time.sleep(0.02)  # a tick of the file system's clock
    prepared.path.write_text(prepared.path.read_text().replace("two", "six"))
    assert shown(prepared())[1] == "<s>⟦six</s>⟧"


def test_of_several_that_ask_at_once_one_tokenises(prepared):
    prepared.on_load = lambda: time.sleep(0.2)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = [future.result().summary for future in [pool.submit(prepared) for _ in range(3)]]
    assert (prepared.loads, found[1:]) == (1, found[:2])


def test_progress_runs_to_the_size_of_the_file(prepared):
    prepared.path.write_text(jsonl({"text": "a", "unread": "x" * 2**19}) * 6)
    told = []
    prepared(progress=lambda done, total: told.append(done / total))
    assert told == sorted(told) and told[0] < 0.5 and told[-1] == 1


def test_a_cut_entry_is_made_again_and_a_flipped_bit_is_refused(prepared):
    first = shown(prepared())
    (stored,) = prepared.cache.glob("*/rows.bin")
    stored.write_bytes(stored.read_bytes()[:-4])
    assert (shown(prepared()), prepared.loads) == (first, 2)
    stored.write_bytes(stored.read_bytes()[:-4] + b"\x03\0\0\0")
    with pytest.raises(DamagedError, match="Remove that folder"):
        shown(prepared())


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(prepared):
    prepared.on_load = lambda: prepared.path.write_text(jsonl({"text": "new"}))
    with pytest.raises(InputError, match="changed while it was being read"):
        prepared()
    assert list(prepared.cache.rglob("rows.bin")) == []


def test_an_unusable_default_cache_is_done_without_and_a_chosen_one_is_refused(prepared, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(prepared.path))
    prepared.cache = None
    assert shown(prepared()) == ["<s>⟦one</s>⟧", "<s>⟦two</s>⟧"]
    prepared.cache = prepared.path / "cache"
    with pytest.raises(InputError, match="must be a folder that can be written"):
        prepared()


def at_once(prepared, count=3):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return [shown(future.result()) for future in [pool.submit(prepared) for _ in range(count)]]


def test_if_the_lock_excludes_nobody_all_succeed_and_one_entry_is_left(prepared, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
    all_building, write_rows = threading.Barrier(3, timeout=20), corpus.write_rows
    monkeypatch.setattr(corpus, "write_rows", lambda *given: (all_building.wait(), write_rows(*given))[1])
    assert at_once(prepared) == [["<s>⟦one</s>⟧", "<s>⟦two</s>⟧"]] * 3
    assert (prepared.loads, len(list(prepared.cache.rglob("rows.bin")))) == (3, 1)


def test_on_storage_without_flock_one_still_tokenises(prepared, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    prepared.on_load = lambda: time.sleep(0.2)
    assert (at_once(prepared)[2], prepared.loads) == (["<s>⟦one</s>⟧", "<s>⟦two</s>⟧"], 1)


def test_a_host_that_remembers_missing_names_takes_the_entry_that_another_has_built(prepared, monkeypatch):
    """As on NFS, a name that this host once missed stays missing. Another host builds it while this one waits."""
    missed, read_bytes, flock, other_host = set(), Path.read_bytes, fcntl.flock, []

    def remembering(path):
        if not other_host and (path.parent in missed or not path.parent.exists()):
            missed.add(path.parent)
            raise FileNotFoundError(path)
        return read_bytes(path)

    def waiting(*arguments):
        if not other_host:
            other_host.append(True)
            prepared()
            other_host.clear()
        flock(*arguments)

    monkeypatch.setattr(Path, "read_bytes", remembering)
    monkeypatch.setattr(fcntl, "flock", waiting)
    assert (shown(prepared()), prepared.loads) == (["<s>⟦one</s>⟧", "<s>⟦two</s>⟧"], 1)


def test_a_build_removes_what_a_killed_job_left_but_not_what_another_host_is_writing(prepared):
    prepared()
    (entry,) = (path.parent for path in prepared.cache.glob("*/rows.bin"))
    dead, live = (entry.with_name(f".{entry.name}.{digit * 16}.ductile-partial") for digit in "01")
    entry.rename(dead)
    os.utime(dead, (0, 0))
    live.mkdir()
    prepared()
    assert (dead.exists(), live.exists(), entry.exists()) == (False, True, True)
