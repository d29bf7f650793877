"""The soak's faults on several hosts: network namespaces under an elastic torchrun, with `layout.replicas: auto`."""

import itertools
import json
import signal
import time
from contextlib import ExitStack
from functools import partial
from unittest import mock

from torch.distributed.elastic.rendezvous import dynamic_rendezvous

from tests.support.cluster.slow_storage import SlowStorage
from tests.support.jobs import TORCHRUN, Job, send

JOINS = "host joins"
KINDS = (
    "host leaves on a signal",
    "host vanishes",
    "host is cut off",
    "host leaves, and torchrun kills a slow save",
    "kill -9 of a rank on one of several hosts",
)
_DECK = *KINDS, *KINDS[:2] * 2  # The other kinds take several times as long.
_HOME = 1  # the host of the rendezvous, which must stay. Rank 0 is on host 0 whenever that one takes part.
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "cable", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


class HostFaults:
    def __init__(self, soak, hosts):
        self._soak, self._hosts, self._random = soak, hosts, soak.random
        self._storage = SlowStorage(soak.folder)
        self._storage.speed_up()
        self._deck = itertools.chain.from_iterable(self._random.sample(_DECK, len(_DECK)) for _ in itertools.count())
        self._ports, self._jobs = itertools.count(29400), {}

    def harm(self, departures):
        """Start a job on two hosts, inject that many faults, with hosts joining in between, and stop the job."""
        self._port, self._host_ranks = next(self._ports), self._random.choice((1, 2))
        with ExitStack() as self._stack:
            before = len(self._starts())
            self._start(_HOME), self._start(self._absent_host())
            self._until_all_train(before)
            for _ in range(departures):
                while len(self._jobs) < self._random.randint(2, len(self._hosts)):
                    self._inject(JOINS, self._absent_host())
                self._inject(next(self._deck), self._random.choice([host for host in self._jobs if host != _HOME]))
            self._stop()

    def _absent_host(self):
        return self._random.choice([host for host in range(len(self._hosts)) if host not in self._jobs])

    def _start(self, index):
        host, soak = self._hosts[index], self._soak
        torchrun = f"--nnodes 1:{len(self._hosts)} --nproc-per-node {self._host_ranks} --max-restarts 999"
        torchrun += f" --local-addr {host.address} --rdzv-backend c10d --rdzv-id soak"
        torchrun += (
            f" --rdzv-endpoint {self._hosts[_HOME].address}:{self._port} --rdzv-conf is_host={int(index == _HOME)},"
        )
        torchrun += "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=4,read_timeout=600"
        command = [*TORCHRUN, *torchrun.split(), "-m", "ductile", "train", soak.recipe, "layout.expert=all"]
        command += [soak.SAVING, "--timeout", "8m"]
        if soak.cold:
            environment = _ENVIRONMENT | self._storage.environment
            job = Job([*host.prefix, *command, "--timeout", "15s"], soak.run, environment, cold=True)
        else:
            job = Job(
                command, soak.run, _ENVIRONMENT, plant=partial(_plant, host.enter, self._storage.plant, soak.plant)
            )
        self._jobs[index] = self._stack.enter_context(job)

    def _inject(self, kind, index):
        time.sleep(self._random.random() * self._soak.longest_pause)
        home, before = self._jobs[_HOME], len(self._starts())
        done = len(home.steps())
        self._soak.count(kind)
        if kind == JOINS:
            self._start(index)
        elif "kill -9" in kind:
            send(
                self._random.choice([*self._jobs[self._random.choice((index, _HOME))].ranks().values()]), signal.SIGKILL
            )
        elif "slow save" in kind:
            self._kill_a_slow_save(index)
        elif "signal" in kind:
            self._jobs.pop(index).process.send_signal(signal.SIGTERM)
        elif "vanishes" in kind:
            _kill(self._jobs.pop(index))
        else:  # Its ranks can still write to the run folder, until the others have gone on without them.
            self._hosts[index].set_cable("down")
            self._soak.hurry(pid for job in self._jobs.values() for pid in job.ranks().values())
            cut_off = self._jobs.pop(index)
        self._until_all_train(before)
        if "cut off" in kind:
            _kill(cut_off)
            self._hosts[index].set_cable("up")
        lost = [start for start in self._starts()[before:] if start["step"] < done]
        assert not lost, f"step {done} was finished, and lost:\n{lost}\n{home.out[-3000:]}\n{home.err[-6000:]}"

    def _kill_a_slow_save(self, index):
        """Do at once what each torchrun would do 30 s after its signal."""
        ranks = [pid for job in self._jobs.values() for pid in job.ranks().values()]
        self._storage.slow_down()
        self._jobs.pop(index).process.send_signal(signal.SIGTERM)
        for pid in ranks:
            send(pid, signal.SIGTERM)
        self._jobs[_HOME].until(lambda: len([*self._soak.run.glob(".writers/[!.]*-standby")]) == len(ranks))
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), ranks):
            send(pid, number)
        self._storage.speed_up()

    def _starts(self):
        path = self._soak.run / "events.jsonl"
        events = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        return [event for event in events if event["event"] == "start"]

    def _until_all_train(self, before):
        """Wait for a new start that has a replica on every host, and for a step after it."""
        home, hosts = self._jobs[_HOME], len(self._jobs)

        def trains():
            *_, last = [None, *self._starts()[before:]]
            layout = last and (last["layout"]["ranks"], last["layout"].get("replicas", 1))
            return layout == (hosts * self._host_ranks, hosts) and len(home.steps()) > last["step"]

        try:
            home.until(trains, poll=0.1)
        except AssertionError as error:
            for index, job in self._jobs.items():
                error.add_note(f"--- host {index} ---\n{job.out[-1000:]}\n{job.err[-6000:]}")
            raise

    def _stop(self):
        self._soak.count("signal to all hosts")
        jobs, self._jobs = [*self._jobs.values()], {}
        for job in jobs:
            job.ranks()
            job.process.send_signal(signal.SIGTERM)
        for job in jobs:
            job.wait()
        assert self._soak.saved_step() == len(jobs[0].steps()), "a signal has lost a step"


def _plant(*plants):
    for plant in plants:
        plant()
    # torchrun polls its rendezvous once a second. On a busy machine, hosts would then keep missing the last call.
    mock.patch.object(dynamic_rendezvous, "_delay", lambda seconds: time.sleep(0.1)).start()
    dynamic_rendezvous._BackendRendezvousStateHolder.__init__.__defaults__ = (0,)  # the seconds that it caches
    # This inspects every imported module. With the preloaded ones it is so slow that no host could join.
    mock.patch.object(dynamic_rendezvous, "get_method_name", lambda depth=2: "").start()
    mock.patch("ductile.transport.roll_call.SECONDS", 0.5).start()  # Under torchrun it only chooses the message.
    mock.patch("ductile.training.rescue.standby.DELAY_SECONDS", 1.0).start()


def _kill(job):
    """All of a host's processes at once."""
    for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), (job.process.pid, *job.ranks().values())):
        send(pid, number)
    job.wait()
