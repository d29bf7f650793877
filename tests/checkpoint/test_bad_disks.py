"""Kills, full disks, failing reads and other people's files."""

import errno
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ductile
from ductile import Checkpoint, History, StorageError
from ductile.checkpoint.history import mark_finished, mark_unfinished
from tests.checkpoint.scenario import files_of

# The profile hook sees every call into C, so no way of changing a file can slip past it.
KILLED_AT_EACH_OPERATION = """
import io, itertools, os, shutil, sys, torch, ductile

LOOKING = {"fspath", "stat", "lstat", "fstat", "listdir", "scandir", "fileno", "urandom", "getcwd", "close"}

def kill_at(count):
    operations = itertools.count()
    def hook(frame, event, function):
        if event == "c_call" and function.__name__ not in LOOKING:
            if function.__module__ in ("posix", "io", "_io") or isinstance(function.__self__, io.IOBase):
                if next(operations) == count:
                    os.write(1, function.__name__.encode() + b" ")
                    os.kill(os.getpid(), 9)
    sys.setprofile(hook)

model = ductile.shard(torch.nn.Linear(3, 3))
before = ductile.History(f"{sys.argv[1]}/before")
for step in (0, 1):
    ductile.save(before.path(step), model, extra={"step": step}, attachments={"a": b"a"})
(before.path(0) / "mine").write_text("mine")  # so this one is taken apart in place, and the other is renamed
for count in itertools.count(0, int(sys.argv[2])):
    history = ductile.History(shutil.copytree(before.folder.parent, f"{sys.argv[1]}/killed/{count}"))
    if not (child := os.fork()):
        kill_at(count)
        ductile.save(history.path(2), model, extra={"step": 2}, attachments={"a": b"a"})
        history.prune(1)
        os._exit(0)
    if not (status := os.waitpid(child, 0)[1]):
        break
    assert status == 9
"""


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_file_operation_of_a_save_and_a_prune_leaves_a_checkpoint_that_loads(alone, tmp_path, stride):
    command, environment = (
        [sys.executable, "-c", KILLED_AT_EACH_OPERATION, tmp_path, str(stride)],
        {"OMP_NUM_THREADS": "1"},
    )
    said = subprocess.check_output(command, timeout=240, env=os.environ | environment, text=True)
    operations = {"open", "mkdir", "write", "flush", "fsync", "replace", "rename", "unlink", "rmdir"}
    assert set(said.split()) >= operations or stride > 1
    model, steps = ductile.shard(torch.nn.Linear(3, 3), alone), []
    for run in sorted((tmp_path / "killed").iterdir(), key=lambda path: int(path.name)):
        history = History(run)
        assert all(Checkpoint(path).verify() == [] for path in history.all())
        steps.append(ductile.load(run, model)["step"])
        history.tidy()
        history.prune(1)
        left = [name.partition("/")[2] for name in files_of(history.folder)]
        assert sorted(left) == ["attachments/a", "manifest.json", "mine", "shard-00000.safetensors"]
    assert steps == sorted(steps)
    assert steps.count(1) > 20 // stride and steps.count(2) > 20 // stride


def fail_to_save(model, run, cause, **options):
    before = sorted(run.rglob("*"))
    with pytest.raises(StorageError, match=f"could not write .*step-00000002.*: {cause}$"):
        ductile.save(History(run).path(2), model, **options)
    with pytest.raises(StorageError, match=cause):
        ductile.save_in_background(History(run).path(2), model, **options).result(60)
    assert sorted(run.rglob("*")) == before
    assert Checkpoint(run).verify() == []


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize(("width", "attached"), [(400, 0), (10, 1 << 20)], ids=["in a shard", "in an attachment"])
def test_a_full_disk_is_a_clear_error_that_leaves_the_last_checkpoint_and_no_litter(alone, small_disk, width, attached):
    model = ductile.shard(torch.nn.Linear(width, width), alone)
    ductile.save(History(small_disk).path(1), model)
    fail_to_save(model, small_disk, "No space left on device", attachments={"large": bytes(attached)})


def save_over_a_limit(group, run):
    model = ductile.shard(torch.nn.Linear(400, 400), group)
    ductile.save(History(run).path(1), model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]) if group.rank else limits)
    try:
        for save in (ductile.save, lambda *arguments: ductile.save_in_background(*arguments).result(60)):
            with pytest.raises(StorageError, match=r"^on rank 1: could not write .*shard-00001.*: File too large$"):
                save(History(run).path(2), model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_one_rank_over_its_quota_fails_the_save_on_all_ranks_alike(ranks, tmp_path):
    ranks.run(2, save_over_a_limit, tmp_path)
    assert list((tmp_path / "checkpoints").iterdir()) == [History(tmp_path).path(1)]
    assert Checkpoint(tmp_path).verify() == []


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE, errno.EMFILE], ids=errno.errorcode.get)
@pytest.mark.parametrize("method", ["open", "stat"])
@pytest.mark.parametrize("name", ["manifest.json", "shard-00001.safetensors", "a.txt"])
def test_a_read_that_fails_is_not_damage(saved, tmp_path, monkeypatch, code, method, name):
    shutil.copytree(saved, History(tmp_path).path(1))
    real = getattr(Path, method)

    def failing(path, *args, **kwargs):
        if path.name == name:
            raise OSError(code, os.strerror(code))
        return real(path, *args, **kwargs)

    monkeypatch.setattr(Path, method, failing)
    with pytest.raises(StorageError, match=f"could not read .*{name}: {os.strerror(code)}"):
        Checkpoint(tmp_path).verify()


def test_pruning_and_tidying_delete_nothing_that_ductile_did_not_write(saved, tmp_path):
    history = History(tmp_path / "run")
    for step in (1, 2, 4, 5, 6):
        shutil.copytree(saved, history.path(step))
    history.path(3).symlink_to(saved)
    mine = [history.folder / "notes", *(history.path(n) / name for n in (1, 5) for name in ("x/y", "attachments/z"))]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (history.path(2) / "manifest.json").write_text("unreadable")
    mark_unfinished(history.path(4))  # beside its manifest
    for step, attachments in ((5, ["notes/a.txt"]), (6, None)):
        (history.path(step) / "manifest.json").unlink()
        mark_unfinished(history.path(step), attachments)
    before = files_of(saved)

    history.prune(1)
    assert all(path.read_text() == "mine" for path in mine)
    history.tidy()
    mark_finished(history.path(4))
    left = {path.name.replace("-microbatch-0000", ""): files_of(path) for path in history.folder.iterdir()}
    assert left == {
        "notes": {},
        "step-00000001.incomplete-1": {"x/y": b"mine", "attachments/z": b"mine"},
        "step-00000002.damaged-1": before | {"manifest.json": b"unreadable"},
        "step-00000003": before,
        "step-00000004": before,
        "step-00000005.incomplete-1": {"x/y": b"mine", "attachments/z": b"mine"},
    }


def test_a_checkpoint_that_is_set_aside_keeps_its_files_and_takes_a_free_name(saved, tmp_path):
    history = History(tmp_path)
    for number in (1, 2):
        moved = history.set_aside(shutil.copytree(saved, history.path(1)), "damaged")
        assert moved == history.folder / f"step-00000001-microbatch-0000.damaged-{number}"
        assert files_of(moved) == files_of(saved)
    assert history.all() == []
