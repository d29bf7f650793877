"""Two hosts, as network namespaces that a virtual switch joins. It needs root and iproute2."""

import json
import signal
import subprocess
import sys

import pytest

import ductile
from tests.support import tiny
from tests.support.cluster.hosts import NoNamespaces, network
from tests.support.jobs import TORCHRUN, Job
from tests.support.runs import HEADS, Runs, assert_same_run

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts():
    try:
        with network(2) as made:
            yield made
    except NoNamespaces as error:
        pytest.skip(str(error))


def test_a_job_on_two_hosts_has_the_bits_of_the_same_layout_on_one(ranks, hosts, tmp_path):
    runs = Runs(ranks, tmp_path, tiny.save_mixture(tmp_path / "model", "qwen3_moe", **HEADS))
    layout = "layout={replicas: 2, expert: 2}"
    runs.train("unbroken", 4, layout)
    jobs = []
    for index, host in enumerate(hosts):
        torchrun = f"--nnodes 2 --node-rank {index} --nproc-per-node 2 --master-addr 10.0.0.1 --master-port 29500"
        command = [*host.prefix, sys.executable, "-m", "torch.distributed.run", *torchrun.split()]
        command += ["-m", "ductile", "train", runs.recipe, layout, f"output={tmp_path / 'hosts'}"]
        jobs.append(subprocess.Popen(command))  # The host's name leads to no address here, so the cable must be found.
    try:
        assert [job.wait(240) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.terminate()
    assert_same_run(runs, "hosts")


class Elastic:
    """Two hosts of two ranks under an elastic torchrun. The one that is not `lost` has the rendezvous."""

    def __init__(self, ranks, hosts, folder, lost, steps):
        self.runs = Runs(ranks, folder, tiny.save_mixture(folder / "model", "qwen3_moe"))
        self.settings = "layout={replicas: 2, expert: 2, owners: [0, 3, 5]}", f"steps={steps}"
        self.hosts, self.lost, self.stays, self.output = hosts, lost, 1 - lost, folder / "run"

    def join(self, index):
        torchrun = f"--nnodes 1:2 --nproc-per-node 2 --max-restarts 5 --local-addr 10.0.0.{index + 1}"
        torchrun += f" --rdzv-backend c10d --rdzv-endpoint 10.0.0.{self.stays + 1}:29400 --rdzv-id run"
        torchrun += f" --rdzv-conf is_host={int(index == self.stays)},last_call_timeout=5,read_timeout=600"
        command = [*self.hosts[index].prefix, *TORCHRUN, *torchrun.split(), "-m", "ductile", "train"]
        environment = {"GLOO_SOCKET_IFNAME": "cable", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        command += [self.runs.recipe, *self.settings, "--timeout", "15s"]
        return Job(command, self.output, environment, cold=True)

    def cable(self, state):
        self.hosts[self.lost].set_cable(state)

    def until_it_trains(self, job, world):
        """Returns the step from which it went on."""
        events = self.output / "events.jsonl"
        job.until(lambda: events.exists() and f'"ranks": {world}' in events.read_text().splitlines()[-1])
        start = json.loads(events.read_text().splitlines()[-1])
        job.until(lambda: len(job.steps()) > start["step"] + 3)
        return start["step"]


@pytest.mark.timeout(900)
def test_when_the_host_of_rank_0_is_cut_off_the_other_finishes(ranks, hosts, tmp_path):
    pair = Elastic(ranks, hosts, tmp_path, lost=0, steps=60)
    with pair.join(pair.stays) as staying, pair.join(pair.lost):
        pair.until_it_trains(staying, 4)
        pair.cable("down")
        done = len(staying.steps())
        assert pair.until_it_trains(staying, 2) >= done  # No checkpoint was due, so the survivors wrote this one.
        assert staying.wait() == 0
    assert "waited 15 s for the host of rank 0" in staying.err
    assert "To fit 2 ranks, layout.expert is 1" in staying.out and "Finished 60 steps" in staying.out
    pair.runs.train("unbroken", 4, *pair.settings)
    assert_same_run(pair.runs, "run")


@pytest.mark.timeout(900)
def test_a_host_that_was_cut_off_rejoins_when_it_is_let_back(ranks, hosts, tmp_path):
    pair = Elastic(ranks, hosts, tmp_path, lost=1, steps=100_000)
    with pair.join(pair.stays) as staying, pair.join(pair.lost) as lost:
        pair.until_it_trains(staying, 4)
        pair.cable("down")
        pair.until_it_trains(staying, 2)
        pair.cable("up")
        pair.until_it_trains(staying, 4)
        for job in (lost, staying):
            job.ranks()
            job.process.send_signal(signal.SIGTERM)
        lost.wait(), staying.wait()
    assert "waited 15 s for ranks 2, 3, which do not answer" in staying.err
    position = ductile.Checkpoint(pair.output).extra["position"]
    assert position["step"] == len(staying.steps())
    pair.runs.train("unbroken", 4, *pair.settings, stop=position["row"])
    assert_same_run(pair.runs, "run")
