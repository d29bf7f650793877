"""Two hosts, as network namespaces that one virtual cable joins. It needs root and iproute2."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import tiny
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
