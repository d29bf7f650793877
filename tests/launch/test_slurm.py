"""The requeueing script, on a real Slurm of one node."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

import ductile
from tests.support.cluster.hosts import NoNamespaces
from tests.support.cluster.slow_storage import SlowStorage
from tests.support.cluster.slurm import PROGRAMS, one_node_slurm
from tests.support.paths import ROOT
from tests.support.runs import assert_same_run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# As in a torch without --shutdown-timeout, the ranks are killed before they have saved.
_TORCHRUN = """#!/bin/sh
TORCH_ELASTIC_SHUTDOWN_TIMEOUT=10 exec {python} -m torch.distributed.run "$@"
"""
_DUCTILE = """#!/bin/sh
exec {python} -m ductile "$@"
"""


@pytest.fixture
def slurm():
    if not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client and munge")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # A socket's path must be short.
        try:
            with one_node_slurm(Path(folder, "cluster")) as started:
                yield started
        except NoNamespaces as error:
            pytest.skip(str(error))


def test_a_job_that_is_signalled_keeps_its_steps_and_requeues_itself_until_it_has_finished(runs, slurm):
    run, log, storage = runs.folder / "run", runs.folder / "slurm.out", SlowStorage(runs.folder)
    (programs := runs.folder / "bin").mkdir()
    for name, text in (("torchrun", _TORCHRUN), ("ductile", _DUCTILE)):
        (programs / name).write_text(text.format(python=sys.executable))
        (programs / name).chmod(0o755)
    settings = "steps=6", "checkpoint={every_steps: 3, background: false}"
    variables = {"PATH": f"{programs}:{os.environ['PATH']}", "RANKS_PER_NODE": "2", "RENDEZVOUS": "127.0.0.1:29500"}
    script = ROOT / "examples/slurm.sh", runs.recipe, run, *settings
    number = slurm.run("sbatch", "--parsable", f"--output={log}", *script, **variables, **storage.environment)

    def until(condition):
        deadline = time.monotonic() + 240
        while not condition():
            said = log.read_text() if log.exists() else slurm.job(number)
            assert time.monotonic() < deadline and slurm.job(number)["JobState"] != "FAILED", said
            time.sleep(0.5)

    until(lambda: any(run.glob("checkpoints/.step-*/shard-*")))
    slurm.run("scancel", "--signal=USR1", number)  # what --signal does as the time limit nears
    until(lambda: any(run.glob("checkpoints/*-rescued/.shard-*")))
    time.sleep(3)
    assert slurm.run("squeue", "--noheader", "--steps", "--format=%j").split() == ["bash", "batch"], log.read_text()
    storage.speed_up()
    until(lambda: slurm.job(number)["JobState"] == "COMPLETED" and "\nfinished: " in log.read_text())

    said = log.read_text()
    assert "Their standby writers saved step 3" in said and "unfinished: step 3 of 6" in said
    assert "Resuming after step 3" in said and slurm.job(number)["Restarts"] == "1"
    assert ductile.Checkpoint(run).extra["position"]["step"] == 6
    runs.train("unbroken", 1, *settings)
    assert_same_run(runs, "run")
