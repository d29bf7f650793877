"""Locks, with `flock` and on storage that has none."""

import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from ductile.errors import StorageError
from ductile.files import heartbeat
from ductile.files.lock import Claims, Lock, locked
from tests.support.forks import PRELOADED
from tests.support.runs import assert_same_run, train_here


def without_flock(number=errno.ENOSYS):
    return mock.patch("fcntl.flock", side_effect=OSError(number, os.strerror(number)))


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.02)


def _count_under_the_lock(group, folder):
    with without_flock():
        for _ in range(4):
            with locked(folder / "lock"):
                count = int((folder / "count").read_text())
                time.sleep(0.01)
                (folder / "count").write_text(str(count + 1))


def test_without_flock_processes_still_take_turns(ranks, tmp_path):
    (tmp_path / "count").write_text("0")
    ranks.run(3, _count_under_the_lock, tmp_path)
    assert (tmp_path / "count").read_text() == "12"
    assert len(os.listdir(tmp_path / "lock.leases")) <= 3


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_lease_is_refused_while_it_is_held_and_free_once_it_is_released(tmp_path, number):
    first, second = Lock(tmp_path / "lock"), Lock(tmp_path / "lock")
    with without_flock(number):
        assert first.acquire(wait=False) and not second.acquire(wait=False)
        first.release()
        assert second.acquire(wait=False)
        second.release()


def test_a_failing_disk_is_not_taken_for_one_without_flock(tmp_path):
    with without_flock(errno.EIO), pytest.raises(StorageError, match="Input/output error"):
        Lock(tmp_path / "lock").acquire(wait=False)


def _hold_for_ever(connection, path, host):
    with without_flock(), mock.patch.object(heartbeat, "_host", (lambda: host) if host else heartbeat._host):
        connection.send(Lock(path).acquire(wait=False))
        threading.Event().wait()


@pytest.mark.parametrize(("host", "stale_seconds"), [(None, 3600), ("another-host", 0.2)])
def test_a_dead_holders_lease_is_free_at_once_on_its_host_and_expires_elsewhere(
    tmp_path, monkeypatch, host, stale_seconds
):
    monkeypatch.setattr(heartbeat, "STALE_SECONDS", stale_seconds)
    holder = PRELOADED.fork(_hold_for_ever, tmp_path / "lock", host)
    assert holder.connection.recv()
    holder.kill()
    holder.wait()
    lock = Lock(tmp_path / "lock")
    with without_flock():
        assert lock.acquire(wait=False)
    lock.release()


def test_one_process_succeeds_a_claim_and_a_late_one_cannot_reuse_its_number(tmp_path):
    claims = Claims(tmp_path)
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(lambda n: claims.succeed(0, bytes([n])), range(8))) == 1
    assert claims.succeed(1, b"second") and not claims.succeed(0, b"late")
    assert (os.listdir(tmp_path), claims.path(claims.latest()).read_bytes()) == (["2"], b"second")


def test_a_run_trains_and_resumes_on_storage_without_flock(runs, alone):
    runs.train_once("unbroken", 1)
    with without_flock():
        assert "Stopped" in train_here(alone, runs.recipe, [f"data.cache={runs.folder / 'cache'}"], microbatches=8)
        assert "Finished" in train_here(alone, runs.recipe, [f"data.cache={runs.folder / 'cache'}"])
    assert_same_run(runs, "run")
