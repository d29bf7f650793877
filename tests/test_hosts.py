"""Two hosts, as network namespaces that one virtual cable joins. It needs root and iproute2."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import ductile
from tests import tiny
from tests.jobs import TORCHRUN, Job
from tests.training.runs import Runs
from tests.training.test_exactness import assert_same_run
from tests.training.test_layouts import HEADS

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts():
    names = [f"ductile-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    try:
        commands = [f"netns add {names[1]}", f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for index, name in enumerate(names):
            steps = f"addr add 10.0.0.{index + 1}/24 dev cable", "link set cable up", "link set lo up"
            commands += [f"-n {name} {step}" for step in steps]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_a_job_on_two_hosts_has_the_bits_of_the_same_layout_on_one(ranks, hosts, tmp_path):
    runs = Runs(ranks, tmp_path, tiny.save_mixture(tmp_path / "model", "qwen3_moe", **HEADS))
    layout = "layout={replicas: 2, expert: 2}"
    runs.train("unbroken", 4, layout)
    jobs = []
    for index, host in enumerate(hosts):
        torchrun = f"--nnodes 2 --node-rank {index} --nproc-per-node 2 --master-addr 10.0.0.1 --master-port 29500"
        command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run", *torchrun.split()]
        command += ["-m", "ductile", "train", runs.recipe, layout, f"output={tmp_path / 'hosts'}"]
        jobs.append(subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"}))
    try:
        assert [job.wait(240) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.terminate()
    assert_same_run(runs, "hosts")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("lost", [0, 1], ids=["the host of rank 0", "another host"])
def test_a_host_that_is_cut_off_is_done_without_and_rejoins(ranks, hosts, tmp_path, lost):
    runs = Runs(ranks, tmp_path, tiny.save_mixture(tmp_path / "model", "qwen3_moe"))
    settings = "layout={replicas: 2, expert: 2, owners: [0, 3, 5]}", "steps=100000"
    stays = 1 - lost  # It has the rendezvous, without which torchrun cannot go on.

    def join(index):
        torchrun = f"--nnodes 1:2 --nproc-per-node 2 --max-restarts 5 --local-addr 10.0.0.{index + 1}"
        torchrun += f" --rdzv-backend c10d --rdzv-endpoint 10.0.0.{stays + 1}:29400 --rdzv-id run"
        torchrun += f" --rdzv-conf is_host={int(index == stays)},last_call_timeout=5"
        command = ["ip", "netns", "exec", hosts[index], *TORCHRUN, *torchrun.split(), "-m", "ductile", "train"]
        environment = {"GLOO_SOCKET_IFNAME": "cable", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return Job([*command, runs.recipe, *settings, "--timeout", "15s"], tmp_path / "run", environment)

    def cable(*words):
        subprocess.run(["ip", "-n", hosts[lost], "link", "set", "cable", *words], check=True)

    def trains_on(job, world):
        events = tmp_path / "run/events.jsonl"
        job.until(lambda: events.exists() and f'"ranks": {world}' in events.read_text().splitlines()[-1])
        start = json.loads(events.read_text().splitlines()[-1])
        job.until(lambda: len(job.steps()) > start["step"] + 3)
        return start["step"]

    with join(stays) as staying:
        with join(lost):
            trains_on(staying, 4)
            cable("down")
            done = len(staying.steps())
            assert trains_on(staying, 2) >= done  # No checkpoint was due, so the survivors wrote this one.
            assert "waited 15 s for" in staying.err and "To fit 2 ranks, layout.expert is 1" in staying.out
        cable("up")
        with join(lost) as back:
            trains_on(staying, 4)
            for job in (back, staying):
                job.ranks()
                job.process.send_signal(signal.SIGTERM)
            back.wait(), staying.wait()
    position = ductile.Checkpoint(tmp_path / "run").extra["position"]
    assert position["step"] == len(staying.steps())
    runs.train("unbroken", 4, *settings, stop=position["row"])
    assert_same_run(runs, "run")
