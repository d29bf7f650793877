"""Rescue checkpoints, written by ranks or from their snapshots, on the pool's ranks."""

import itertools
import math
import signal
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import ductile
from ductile.checkpoint.rescue import Rescue
from ductile.files import heartbeat
from ductile.files.durable import names_in
from ductile.recipe.parser import read_recipe
from ductile.run.folder import RunFolder
from ductile.training.rescue import last_step, snapshot
from ductile.training.rescue.last_step import LastStep
from ductile.training.rescue.standby import Overtaken
from ductile.training.rescue.survivor import Survivor
from ductile.training.rescue.writer import start_writer
from ductile.training.trainer import Trainer
from tests.checkpoint.scenario import files_of
from tests.support.runs import assert_same_run, slow_except, train_here
from tests.support.s3 import s3, s3_server  # noqa: F401

LINES = [{"step": 1, "loss": 0.1, "grad_norm": math.inf}]


def after_a_step(group, folder, replicas):
    """Returns a `Rescue` of a state that is also saved as `calm`, and that has since begun another window."""
    torch.manual_seed(0)
    model = ductile.shard(torch.nn.Sequential(torch.nn.Linear(5, 7)), group, replicas=replicas)
    optimizer, window = ductile.Optimizer(model), ductile.Window(model)
    rescue = Rescue(optimizer, window, {"note.txt": b"kept \xff"}, adapters_only=False)
    window.backward(model(torch.full((1, 5), group.rank + 1.0, device=group.device)).sum(), count=1)
    optimizer.step(window.finish())
    ductile.save(f"{folder}/calm", model, optimizer, window, attachments={"note.txt": b"kept \xff"})
    window.backward(model(torch.ones(1, 5, device=group.device)).sum(), count=1)
    return rescue


def write_as_survivor(group, folder, case):
    """Two replicas of two ranks. Returns whether this rank completed the checkpoint."""
    rescue = after_a_step(group, folder, 2)
    if group.rank in {"whole": (0, 3), "a piece is gone": (1, 3), "overtaken": ()}[case]:
        return False
    require_unchanged = mock.Mock(side_effect=Overtaken if case == "overtaken" else None)
    try:
        with rescue.reading({}) as shard:
            return LastStep(1, group.rank, shard, LINES).write(RunFolder(folder, "job"), math.inf, require_unchanged)
    except Overtaken:
        return False


def assert_rescued(folder):
    assert ductile.diff(folder, f"{folder}/calm") == [] and ductile.Checkpoint(folder).verify() == []


RESCUES = "whole", "a piece is gone", "overtaken"


@pytest.mark.parametrize(
    ("remote", "case"),
    slow_except([*((False, case) for case in RESCUES), (True, "whole")], itertools.product([False, True], RESCUES)),
)
def test_survivors_leave_a_checkpoint_only_if_they_hold_all_of_one_step(ranks, tmp_path, request, remote, case):
    folder = f"{request.getfixturevalue('s3').url}/run" if remote else str(tmp_path)
    assert any(ranks.run(4, write_as_survivor, folder, case)) == (case == "whole")
    (history := ductile.History(folder)).tidy()
    if case == "whole":
        assert_rescued(folder)
    else:
        assert names_in(history.folder) == []


def write_from_a_snapshot(group, folder):
    with snapshot.new_memory_file() as file:
        with after_a_step(group, folder, 1).reading({}) as shard:
            snapshot.write_snapshot(file, LastStep(1, group.rank, shard, LINES), lambda: None)
        for tensor in shard.tensors.values():
            tensor.zero_()
        last = snapshot.read_snapshot(file.fileno())
    assert last.metrics == LINES and all(tensor.is_cpu for tensor in last.shard.tensors.values())
    last.write(RunFolder(folder, "job"), math.inf)


def test_a_snapshot_keeps_the_state_as_it_was(ranks, tmp_path):
    ranks.run(3, write_from_a_snapshot, str(tmp_path))
    assert_rescued(tmp_path)
    assert ductile.Checkpoint(tmp_path).attachments() == {"note.txt": b"kept \xff"}


@pytest.mark.slow
def test_a_snapshot_of_a_gpus_state_is_written_from_the_host(gpu_ranks, tmp_path):
    gpu_ranks.run(2, write_from_a_snapshot, str(tmp_path))
    assert_rescued(tmp_path)


def test_a_third_replica_writes_once_the_first_twos_writers_have_died(alone, tmp_path, monkeypatch):
    monkeypatch.setattr(last_step, "_POLL_SECONDS", 0.01)
    folder = RunFolder(str(tmp_path), "job")
    with after_a_step(alone, tmp_path, 1).reading({}) as shard, ExitStack() as first_two:
        for rank in range(2):
            first_two.enter_context(folder.writers.announcing("job", rank, standby=bool(rank)))
        third = LastStep(1, 2, shard, LINES)
        assert not third.write(folder, time.monotonic() + 0.05) and names_in(folder.history.folder) == []
        first_two.close()
        assert third.write(folder, math.inf)
    assert_rescued(tmp_path)


@pytest.mark.parametrize("noticed", [True, False])
def test_a_late_writer_changes_no_file_of_a_newer_job(alone, runs, monkeypatch, noticed):
    """Without `noticed`, the writer was paused after its checks, and wakes up when the newer job has rescued."""
    run, recipe = runs.folder / "run", read_recipe(runs.recipe)
    rescue = after_a_step(alone, runs.folder, 1)
    with RunFolder(str(run), "old") as old:
        old.claim(), old.begin(recipe, 0, ())
    with RunFolder(str(run), "new") as new, rescue.reading({"job": "new"}) as shard:
        new.claim(), new.begin(recipe, 0, ())
        assert LastStep(1, 0, shard, LINES).write(new, math.inf)
    before = files_of(run)
    monkeypatch.setattr(LastStep, "_is_saved", lambda *_: False)
    with rescue.reading({"job": "old"}) as shard:
        if noticed:
            with pytest.raises(ductile.DuctileError, match="has taken the run folder"):
                LastStep(1, 0, shard, LINES).write(old, math.inf)
            assert files_of(run) == before
        else:
            monkeypatch.setattr(old, "require_current", lambda: None)
            LastStep(1, 0, shard, LINES).write(old, math.inf)
            assert before.items() <= files_of(run).items()


def test_a_writers_own_start_counts_towards_the_grace(tmp_path):
    with snapshot.new_memory_file() as file, start_writer(file, tmp_path, "job", 0, time.monotonic() + 0.3) as writer:
        writer.send_signal(signal.SIGSTOP)
        time.sleep(0.3)
        writer.send_signal(signal.SIGCONT)
    assert (writer.returncode, names_in(tmp_path)) == (0, [])


def test_a_hand_off_stops_the_job_even_if_no_handler_has_noted_its_signal(alone, runs):
    with mock.patch.object(Survivor, "may_step", side_effect=itertools.chain([True], itertools.repeat(False))):
        assert "Stopped inside step 2, after microbatch 6" in train_here(alone, runs.recipe, ["steps=4"])
    runs.train("run", 1)
    runs.train_once("unbroken", 1)
    assert_same_run(runs, "run")


def test_a_job_waits_for_a_writer_on_another_host_only_while_its_heartbeat_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "STALE_SECONDS", 0.05)
    (tmp_path / ".writers").mkdir()
    with RunFolder(str(tmp_path)) as folder:
        for beat in range(3):
            (tmp_path / ".writers/job-0").write_text(f"another-host 1 token {beat}")
            assert folder.try_to_claim() == "being saved"
            time.sleep(0.06)
        assert folder.try_to_claim() == "claimed"


def test_free_memory_is_within_the_limit_of_an_enclosing_cgroup(tmp_path, monkeypatch):
    counts = "anon 1500\nshmem 100\ninactive_file 400\nactive_file 1000\n"
    for name, text in {"max": "5000", "current": "3000", "stat": counts}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    version_2 = (str(tmp_path), *snapshot._CGROUPS[""][1:])
    monkeypatch.setattr(snapshot, "_CGROUPS", {"": version_2, "memory": version_2})
    assert snapshot.free_memory() == 3400


class Counts:
    steps = 0

    def on_step(self, run, metrics):
        metrics["counted"] = self.steps = self.steps + 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def train_in_the_callers_process(group, recipe, output, fails):
    def _round(self, microbatches, plain=Trainer._round):
        if fails and self.position.step == 2:
            raise RuntimeError("the connection was lost")
        plain(self, microbatches)

    with mock.patch.object(Trainer, "_round", _round):
        try:
            return ductile.train(recipe, callbacks=[Counts()], overrides=[f"output={output}", "layout.replicas=2"]).step
        except RuntimeError as error:
            return getattr(error, "__notes__", [])


def test_a_fault_in_a_callers_process_rescues_the_last_step_with_its_callbacks_state(runs):
    notes = runs.ranks.run(2, train_in_the_callers_process, runs.recipe, runs.folder / "run", True)
    assert ["The survivors saved step 2"] in notes
    for name in ("run", "unbroken"):
        assert runs.ranks.run(2, train_in_the_callers_process, runs.recipe, runs.folder / name, False) == [4, 4]
    assert_same_run(runs, "run")
    assert [line["counted"] for line in runs.metrics("run")] == [1, 2, 3, 4]
