"""The requeueing script, on a real Slurm of one node, and with stand-ins for the programs that it calls."""

import os
import shutil
import subprocess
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

# As in a torch without --shutdown-timeout, the ranks are killed before they have saved.
_REAL = {
    "torchrun": f'TORCH_ELASTIC_SHUTDOWN_TIMEOUT=10 exec {sys.executable} -m torch.distributed.run "$@"',
    "ductile": f'exec {sys.executable} -m ductile "$@"',
}

# This torchrun sends a signal to its task alone, as Slurm's proctrack/cgroup does, and saves if that comes back.
_STAND_INS = {
    "srun": 'shift 2; exec "$@"',
    "scontrol": 'echo "$@"',
    "torchrun": """
trap 'sleep 0.2; echo "step 1" > progress; exit 1' $SIGNAL
[ "$SIGNAL" ] || exit 7
kill -$SIGNAL $PPID
for _ in $(seq 100); do sleep 0.05; done
""",
    "ductile": 'echo "unfinished: $(cat progress)"; exit 3',
}


def install(programs, folder):
    """Write shell scripts into a new folder, and return a PATH that starts with it."""
    folder.mkdir()
    for name, text in programs.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


@pytest.mark.parametrize(("signal", "code"), [("USR1", 0), ("TERM", 0), ("", 7)])
def test_a_signal_to_the_task_alone_reaches_torchrun_and_a_failure_is_not_requeued(tmp_path, signal, code):
    (tmp_path / "progress").write_text("no checkpoint")
    variables = {"PATH": install(_STAND_INS, tmp_path / "bin"), "SIGNAL": signal, "SLURM_JOB_ID": "5"}
    variables |= {"SLURM_CPUS_ON_NODE": "1", "RENDEZVOUS": "unused"}
    command = "bash", ROOT / "examples/slurm.sh", "recipe.yaml", "run"
    job = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert (job.returncode, job.stdout) == (code, "unfinished: step 1\nrequeue 5\n" if signal else ""), job.stderr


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


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_job_that_is_signalled_keeps_its_steps_and_requeues_itself_until_it_has_finished(runs, slurm):
    run, log, storage = runs.folder / "run", runs.folder / "slurm.out", SlowStorage(runs.folder)
    settings = "steps=6", "checkpoint={every_steps: 3, background: false}"
    variables = {"PATH": install(_REAL, runs.folder / "bin"), "RANKS_PER_NODE": "2", "RENDEZVOUS": "127.0.0.1:29500"}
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
