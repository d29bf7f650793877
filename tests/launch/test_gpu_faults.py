"""Deaths and hangs among GPU ranks, whose collectives block streams and never raise."""

import os
import sys
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import ductile
from ductile.launch.watched import Watch
from ductile.training import watchdog
from ductile.transport import device, stream_waits
from ductile.transport.group import Pending
from ductile.transport.meeting import Meeting
from ductile.transport.waits import waiting
from tests.support.jobs import DUCTILE, Job


class Stream:
    """A GPU's queue, which has got as far as its first `reached` events."""

    def __init__(self, reached):
        self.reached, self.recorded = reached, 0

    def record(self, gpu, event):
        self.recorded = place = self.recorded + 1
        return SimpleNamespace(query=lambda: place <= self.reached)


@pytest.fixture
def dog():
    dog = watchdog.Watchdog(Meeting(dist.HashStore(), 0, 2), timeout=600, grace=600, leave=print, note=print)
    yield dog
    dog.close()


@pytest.mark.parametrize(
    ("reached", "in_download", "state", "detail"),
    [
        (3, False, "waiting", ""),  # the host is in a model's own `.item()`, or at a full queue of launches
        (3, True, "waiting", ""),
        (2, True, "busy", "a kernel that its GPU has not finished"),
        (4, False, "busy", "_answer"),  # its GPU is idle, and it is this test that is late
    ],
)
def test_a_gpu_rank_is_waiting_if_its_stream_is(dog, monkeypatch, reached, in_download, state, detail):
    monkeypatch.setattr(stream_waits, "record_event", Stream(reached).record)
    result = torch.empty(1, device="meta")
    with stream_waits.following_stream(result.device):
        for _ in range(2):
            Pending(result, [SimpleNamespace(wait=lambda: None)]).wait()
        with waiting(for_gpu=True) if in_download else nullcontext():
            answer = dog._answer()
    assert (answer.state, answer.detail.partition(" (")[0]) == (state, detail)


def test_a_driver_that_does_not_answer_does_not_hold_up_the_roll_call(dog, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(watchdog, "_DRIVER_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "a_stream_is_waiting", lambda: not released.wait())
    assert dog._answer().state == "waiting"
    released.set()


def test_a_fault_of_the_ranks_own_gpu_is_not_taken_for_lost_contact():
    with pytest.raises(RuntimeError) as caught:
        device.download(torch.empty(1, device="meta"))
    assert not watchdog._is_lost_contact(caught.value)


def test_an_error_that_only_nccl_has_seen_ends_the_rank(monkeypatch):
    monkeypatch.setattr(watchdog, "_LISTEN_SECONDS", 0.05)
    outcomes = []

    def leave(outcome):
        outcomes.append(outcome)
        dog._closed.set()

    dog = watchdog.Watchdog(Meeting(dist.HashStore(), 0, 1), timeout=600, grace=600, leave=leave, note=print)
    dog._gpu = SimpleNamespace(has_failed=lambda: True), SimpleNamespace(lost_at=None)
    with waiting():
        while not outcomes:
            time.sleep(0.05)
    dog.close()
    assert outcomes[0].retry and "a connection between them is broken" in outcomes[0].message


def _settings_as_the_group_is_made(monkeypatch):
    def join(*_, **__):
        raise ductile.InputError(dict(os.environ))

    monkeypatch.setattr("ductile.launch.watched.join", join)
    meeting, watch = Meeting(dist.HashStore(), 0, 2), Watch(1800, 600, print, print)
    with pytest.raises(ductile.InputError) as caught, watch.join(meeting, torch.device("cpu"), exact=True):
        pass
    return caught.value.args[0]


def test_torch_is_told_not_to_end_the_survivors_whatever_torchrun_has_set(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_BLOCKING_WAIT": "1"})
    found = _settings_as_the_group_is_made(monkeypatch)
    assert found["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == found["TORCH_NCCL_BLOCKING_WAIT"] == "0"
    assert int(found["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"]) > 1800 + 600


_PLANTED = """
import os, sys, threading
if "ductile" in sys.orig_argv:
    from tests.gpu import simulated
    gpu = simulated.install()
    from ductile.transport import process
    process.choose_device = lambda *_: gpu
    from ductile.parallel import kernel_setup
    kernel_setup.prove = lambda *_: {}
    from ductile.training.trainer import Trainer

    def _round(self, microbatches, plain=Trainer._round):
        if self.position.step == 2:
            self.group.gather(None)
            if self.group.rank == 1:
                os.kill(os.getpid(), 9)
            threading.Event().wait()  # as behind an NCCL kernel that waits for the dead rank
        plain(self, microbatches)

    Trainer._round = _round
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_gpu_rank_that_is_blocked_for_good_notices_a_death_and_saves_the_last_step(runs):
    (runs.folder / "sitecustomize.py").write_text(_PLANTED)
    environment = {"PYTHONPATH": os.pathsep.join([str(runs.folder), *sys.path])}
    command = [*DUCTILE, "train", runs.recipe, "device=cuda", "layout.replicas=2", "--ranks", 2, "--max-restarts", 0]
    with Job(command, runs.folder / "run", environment, cold=True) as job:
        assert job.wait() == 1
    assert "rank 1 was killed by SIGKILL. The survivors saved step 2" in job.err
    assert "2 SIM ranks" in job.out and ductile.Checkpoint(job.output).extra["position"]["step"] == 2
