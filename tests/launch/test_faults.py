"""Signals, deaths and hangs, in real jobs of the command."""

import json
import os
import signal
import threading
from functools import partial
from unittest import mock

import pytest

import ductile
from tests.soak import Soak
from tests.support import tiny
from tests.support.cluster.timeouts import hurry_on_request
from tests.support.jobs import DUCTILE, TORCHRUN, Job, send
from tests.support.runs import Runs, assert_same_run
from tests.support.s3 import s3, s3_server  # noqa: F401

LONG = "steps=100000", "checkpoint.every_minutes=null"


def start(runs, *arguments, plant=None):
    return Job([*DUCTILE, "train", runs.recipe, *LONG, *arguments], runs.folder / "run", plant=plant)


def _hurry_on_request(folder):
    hurry_on_request(folder)
    mock.patch("ductile.transport.roll_call.SECONDS", 0.2).start()  # Only the rank that calls the roll can answer.


def saved_step(runs):
    return ductile.Checkpoint(runs.folder / "run").extra["position"]["step"]


def assert_as_if_calm(runs, world, *settings):
    row = ductile.Checkpoint(runs.folder / "run").extra["position"]["row"]
    runs.train("unbroken", world, *LONG, *settings, stop=row)
    assert_same_run(runs, "run")


def test_a_short_soak_ends_on_the_bits_of_a_calm_run(tmp_path):
    soak = Soak(tmp_path, seed=1, most_ranks=3, cold=False)
    soak.harm(("signal to a rank", "kill -9 of a rank", "kill -9 of the launcher during a save"), 6)
    soak.compare()
    assert len(soak.faults) == 7


def test_a_frozen_rank_is_named_and_restarts_that_get_nowhere_are_bounded(runs):
    plant = partial(_hurry_on_request, runs.folder)
    with start(runs, "--ranks", 2, "--timeout", "8m", "--max-restarts", 1, plant=plant) as job:
        job.until_it_trains()
        send(job.ranks()[1], signal.SIGSTOP)
        (runs.folder / str(job.ranks()[0])).touch()
        job.until_it_trains(starts=2)
        send(job.ranks()[0], signal.SIGKILL)
        assert job.wait() == 1
    assert job.err.splitlines() == [
        "ductile: the ranks waited 480 s for rank 1, which does not answer. Starting again, 1 of 1",
        "ductile: rank 0 was killed by SIGKILL. That was after 1 restart. "
        "Run the same command to go on from the newest checkpoint",
    ]


def test_a_job_that_cannot_save_within_the_grace_is_ended_and_not_restarted(runs):
    with start(runs, "--ranks", 2, "--grace", "1s") as job:
        job.until_it_trains()
        send(job.ranks()[0], signal.SIGSTOP)
        send(job.ranks()[1], signal.SIGUSR1)
        assert job.wait() == 1
    assert job.err.count("\n") == 1 and "had not saved 1 s after the signal" in job.err


def test_survivors_of_two_replicas_write_the_last_step_out_between_them(ranks, tmp_path):
    runs = Runs(ranks, tmp_path, tiny.save_mixture(tmp_path / "model", "qwen3_moe"))
    settings = "layout={replicas: 2, expert: 2, owners: [0, 3, 5]}", "precision=fp16"
    with start(runs, *settings, "--ranks", 4, "--max-restarts", 0) as job:
        job.until_it_trains(steps=3)
        pids = job.ranks()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in (0, 3):  # one of each replica, and the one that writes the metrics
                send(pids[rank], number)
            done = len(job.steps())
        assert job.wait() == 1
    assert f"was killed by SIGKILL. The survivors saved step {saved_step(runs)}" in job.err
    assert saved_step(runs) >= done
    (runs.folder / "run/metrics.jsonl").write_text("")  # as if rank 0's host had never flushed it
    runs.train("run", 4, *LONG, *settings, stop=4)
    assert_as_if_calm(runs, 4, *settings)


@pytest.mark.slow
def test_ranks_save_and_end_when_sigusr1_kills_torchrun(runs):
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "ductile", "train", runs.recipe, *LONG]
    with Job(command, runs.folder / "run") as job:
        job.until_it_trains()
        job.ranks()
        job.process.send_signal(signal.SIGUSR1)
        job.wait()
    assert saved_step(runs) == len(job.steps())
    assert_as_if_calm(runs, 1)


def _fail_saves_on_rank_1(error):
    """With None for the error, the save hangs."""
    from ductile.checkpoint import save

    def write_tensors(*arguments, plain=save.write_tensors, **options):
        if os.environ["RANK"] != "1":
            return plain(*arguments, **options)
        if error is None:
            threading.Event().wait()
        raise error

    save.write_tensors = write_tensors


@pytest.mark.parametrize(
    ("error", "timeout", "cause", "restarts"),
    [
        (OSError(28, "No space left on device"), "8m", "No space left on device", 0),
        pytest.param(RuntimeError("it broke"), "8m", "rank 1, which failed with Runtime", 1, marks=pytest.mark.slow),
        pytest.param(None, "8s", "waited 8 s for rank 1, which is in wait", 1, marks=pytest.mark.slow),
    ],
)
def test_a_fault_of_the_machine_is_tried_again_and_a_full_disk_is_not(runs, error, timeout, cause, restarts):
    command = [*DUCTILE, "train", runs.recipe, "--ranks", 2, "--timeout", timeout, "--max-restarts", 1]
    with Job(command, runs.folder / "run", plant=partial(_fail_saves_on_rank_1, error)) as job:
        assert job.wait() == 1
    assert cause in job.err.splitlines()[-1] and job.starts() == 1 + restarts


@pytest.mark.slow
def test_a_job_in_a_bucket_loses_no_step_to_a_death(runs, s3):  # noqa: F811
    settings, output = ("layout.replicas=2", "steps=60", "checkpoint.every_steps=7"), f"{s3.url}/run"
    runs.train("unbroken", 2, *settings)
    with Job([*DUCTILE, "train", runs.recipe, *settings, "--ranks", 2], output) as job:
        job.until(lambda: "step 10/60" in job.out)
        send(job.ranks()[0], signal.SIGKILL)
        assert job.wait() == 0, job.err
    assert "The survivors saved step" in job.err and ductile.diff(output, runs.folder / "unbroken") == []
    assert [json.loads(line)["step"] for line in s3.get("run/metrics.jsonl").splitlines()] == [*range(1, 61)]


@pytest.mark.slow
def test_a_restart_counts_the_microbatches_that_were_saved(runs):
    with start(runs, "checkpoint.every_steps=2", "--ranks", 2, "--stop-after-microbatches", 301) as job:
        job.until_it_trains(steps=6)
        send(job.ranks()[1], signal.SIGKILL)
        assert job.wait() == 0
    assert "Resuming" in job.out and ductile.Checkpoint(job.output).extra["position"]["row"] == 301
    assert_as_if_calm(runs, 1)


@pytest.mark.slow
def test_elastic_torchrun_leaves_a_rank_spare_to_keep_the_replica_count(runs):
    runs.train("unbroken", 2, "layout.replicas=2")
    torchrun = "--nnodes=1:2", "--nproc-per-node=3", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0"
    command = [*TORCHRUN, *torchrun, "--rdzv-conf=last_call_timeout=1", "-m", "ductile", "train", runs.recipe]
    with Job([*command, "layout.replicas=2"], runs.folder / "run", cold=True) as job:  # Ranks read its command line.
        assert job.wait() == 0, job.err
    assert "To fit 3 ranks, 1 of them waits as a spare." in job.out
    assert_same_run(runs, "run")
