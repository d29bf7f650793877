"""Saves that outlive their ranks, in real jobs under torchrun. Linux only."""

import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import psutil
import pytest

import ductile
from ductile.training.rescue import standby
from ductile.training.trainer import Trainer
from tests.support.cluster.slow_storage import SlowStorage
from tests.support.jobs import TORCHRUN, Job, is_alive, send
from tests.support.runs import assert_same_run
from tests.support.s3 import s3, s3_server  # noqa: F401

LONG = "steps=100000", "checkpoint.every_minutes=null"
SCRIPT = "import sys, ductile\nductile.train(sys.argv[1], overrides=sys.argv[2:])\n"


def _plant(*plants):
    mock.patch.object(standby, "DELAY_SECONDS", 0.2).start()
    for plant in plants:
        plant()


def writers_of(run):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if "ductile.training.rescue.writer" in (words := process.cmdline()) and str(run) in words[-1]:
                found.append(process.pid)
    return found


def until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def under_torchrun(runs, *arguments, plants=(), program=("ductile", "train")):
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", *program, runs.recipe, *LONG, *arguments]
    try:
        with Job(command, runs.folder / "run", plant=partial(_plant, *plants)) as job:
            job.until_it_trains(steps=2)
            yield job
    finally:
        for pid in writers_of(runs.folder / "run"):
            send(pid, signal.SIGKILL)


def kill_as_torchrun_does(job, writers=2):
    """Signal torchrun, and do at once what it would do 30 s later. Returns the standby writers' process ids."""
    ranks = job.ranks()
    job.process.send_signal(signal.SIGTERM)
    job.until(lambda: len([*job.output.glob(".writers/[!.]*-standby")]) == writers)
    for pid in ranks.values():
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    job.wait()
    return writers_of(job.output)


def assert_as_if_calm(runs, world=1, *settings):
    row = ductile.Checkpoint(runs.folder / "run").extra["position"]["row"]
    runs.train("unbroken", world, *LONG, *settings, stop=row)
    assert_same_run(runs, "run")


def _never_end_a_round_after(step):
    def _round(self, microbatches, plain=Trainer._round):
        if self.position.step == step:
            threading.Event().wait()
        plain(self, microbatches)

    Trainer._round = _round


def until_stalled(job):
    """Wait until the ranks are inside a save, so that they finish no more steps. Returns how many they have."""
    job.until(lambda: len([*job.output.glob("checkpoints/.step-*/shard-*")]) == 2)
    return len(job.steps())


@pytest.mark.parametrize("caller", ["command", pytest.param("python", marks=pytest.mark.slow)])
def test_the_next_job_waits_for_a_save_that_has_outlived_its_ranks(runs, monkeypatch, caller):
    storage = SlowStorage(runs.folder)
    (runs.folder / "script.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(runs.folder)
    program = ("ductile", "train") if caller == "command" else ("script",)
    saving = "checkpoint.every_steps=5", "checkpoint.background=false"
    with under_torchrun(runs, *saving, plants=[storage.plant], program=program) as job:
        assert until_stalled(job) == 5
        writers = kill_as_torchrun_does(job)
        assert len(writers) == 2 and ductile.History(job.output).all() == []
        command = [sys.executable, "-m", "ductile", "train", runs.recipe, *LONG, "--stop-after-microbatches", 7]
        with Job(command, job.output) as second:
            second.until(lambda: "Waiting for the previous job's last step" in second.out)
            storage.speed_up()
            assert second.wait() == 0, second.err
        until(lambda: not any(map(is_alive, writers)))
        assert "Their standby writers saved step 5" in job.err
    assert "Resuming after step 5" in second.out and os.listdir(job.output / ".writers") == []
    assert_as_if_calm(runs)


@pytest.mark.slow
def test_a_round_that_outlasts_torchruns_patience_loses_no_finished_step(runs):
    with under_torchrun(runs, plants=[partial(_never_end_a_round_after, 4)]) as job:
        job.until(lambda: len(job.steps()) == 4)
        writers = kill_as_torchrun_does(job)
        until(lambda: not any(map(is_alive, writers)))
    assert "Resuming after step 4" in runs.train("run", 3, *LONG, stop=6)
    assert_as_if_calm(runs)


@pytest.mark.slow
def test_standby_writers_save_to_a_bucket(runs, s3):  # noqa: F811
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "ductile", "train", runs.recipe, "steps=6"]
    command.append("logging.every_steps=1")
    with Job(command, output := f"{s3.url}/run", plant=partial(_plant, partial(_never_end_a_round_after, 4))) as job:
        job.until(lambda: "step 4/6" in job.out)
        ranks = job.ranks()
        job.process.send_signal(signal.SIGTERM)
        job.until(lambda: len(s3.names("run/.writers/")) == 2, poll=0.2)
        for pid in ranks.values():
            send(pid, signal.SIGKILL)
        job.wait()
    assert "Resuming after step 4" in runs.train("", 1, "steps=6", f"output={output}")
    runs.train("unbroken", 1, "steps=6")
    assert ductile.diff(output, runs.folder / "unbroken") == []
    assert [json.loads(line)["step"] for line in s3.get("run/metrics.jsonl").splitlines()] == [*range(1, 7)]


def test_a_survivors_rescue_outlasts_torchruns_signal_and_then_needs_no_writer(runs):
    storage = SlowStorage(runs.folder)
    with under_torchrun(runs, "layout.replicas=2", plants=[storage.plant]) as job:
        done = len(job.steps())
        send(job.ranks()[0], signal.SIGKILL)
        job.until(lambda: any(job.output.glob(".writers/[!.]*-1-standby")))
        storage.speed_up()
        job.wait()
        assert writers_of(job.output) == [] and "The survivors saved step" in job.err
    assert ductile.Checkpoint(job.output).extra["position"]["step"] >= done
    assert os.listdir(job.output / ".writers") == []


@pytest.mark.slow
def test_a_writer_ends_by_itself_when_the_grace_is_over(runs):
    with under_torchrun(runs, "--grace", "8s", plants=[SlowStorage(runs.folder).plant]) as job:
        writers = kill_as_torchrun_does(job)
        until(lambda: not any(map(is_alive, writers)), seconds=30)
    assert len(writers) == 2 and "Finished" in runs.train("run", 1)


def _end_rounds_only_after_a_hand_off(run):
    def _round(self, microbatches, plain=Trainer._round):
        plain(self, microbatches)
        if self.position.step == 3 and self.window.totals.microbatches == 6:
            (run / "late").touch()
            until(lambda: len([*run.glob(".writers/[!.]*-standby")]) == 2)

    Trainer._round = _round


def test_ranks_that_have_handed_off_a_step_take_no_other_and_save_their_window(runs):
    with under_torchrun(runs, plants=[partial(_end_rounds_only_after_a_hand_off, runs.folder / "run")]) as job:
        job.until((job.output / "late").exists)
        job.process.send_signal(signal.SIGTERM)
        job.wait()
        assert writers_of(job.output) == []
    assert "Stopped inside step 4, after microbatch 6" in job.out
    runs.train("run", 3, *LONG, stop=6)
    assert_as_if_calm(runs)


def _have_no_memory():
    standby.free_memory = lambda: 1000


@pytest.mark.slow
def test_without_room_for_a_copy_the_ranks_say_so_and_still_save(runs):
    storage = SlowStorage(runs.folder)
    with under_torchrun(runs, plants=[storage.plant, _have_no_memory]) as job:
        job.process.send_signal(signal.SIGTERM)
        job.until(lambda: job.err.count("has no standby writer") == 2)
        storage.speed_up()
        job.wait()
    assert_as_if_calm(runs)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_resize_loses_no_finished_step_when_a_save_takes_90_seconds(runs):
    """Nothing is patched but the storage. A second torchrun joins, so the first stops its ranks, and kills them."""
    storage = SlowStorage(runs.folder, seconds=90)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = "--nnodes 1:2 --nproc-per-node 2 --local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-id run"
    torchrun += f" --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf last_call_timeout=1,keep_alive_max_attempt=30"
    command = [*TORCHRUN, *torchrun.split(), "-m", "ductile", "train", runs.recipe, *LONG]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "PET_NNODES": "1:2"}
    with Job(command, runs.folder / "run", environment, plant=storage.plant) as first:
        first.until_it_trains(steps=3)
        with Job(command, first.output, environment, plant=storage.plant) as second:
            done = until_stalled(first)
            first.until(lambda: "Resuming" in first.out + second.out, poll=0.2)
            storage.speed_up()
            first.until(lambda: len(first.steps()) > done + 2)
            for job in (first, second):
                job.ranks()
                job.process.send_signal(signal.SIGTERM)
            first.wait(), second.wait()
    assert "forcefully exiting" in first.err and f"Their standby writers saved step {done}" in first.err
    said = first.out + second.out
    assert f"Resuming after step {done}," in said and "on 4 CPU ranks" in said and writers_of(first.output) == []
    assert_as_if_calm(runs)
