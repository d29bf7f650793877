"""Inject fault after fault into a run, and check that it ends on the bits of an undisturbed one: python -m tests.soak

The seed fixes which faults come, and in what order. Where each one lands also depends on the machine's timing.
"""

import argparse
import itertools
import json
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import ductile
from tests import soak_hosts
from tests.support import tiny
from tests.support.cluster.hosts import NoNamespaces, network
from tests.support.cluster.timeouts import hurry_on_request
from tests.support.jobs import DUCTILE, Job, send
from tests.support.toy import assert_same_bits

EXPERTS, STEP_ROWS = 5, 6
TIMINGS = ("seconds", "update_seconds", "peak_memory_mb", "mfu")
STOPS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1
KINDS = (
    "signal to the launcher",
    "signal to a rank",
    "kill -9 of a rank",
    "kill -9 of a rank during a save",
    "kill -9 of the launcher",
    "kill -9 of the launcher during a save",
    "kill -9 of the launcher during start-up",
    "frozen rank",
)
_BETWEEN_JOBS = "change of the rank count", "change of owners", "change of recompute", "flipped bit"
_HOSTS, _SHARE_ON_HOSTS, _DEPARTURES = 3, 0.12, 5  # A fault on several hosts takes longest, for torchrun's rendezvous.


class Soak:
    SAVING = "checkpoint={every_steps: 3, every_minutes: 0.005, keep: 3}"

    def __init__(self, folder, seed, replicas=1, most_ranks=4, say=print, cold=True, hosts=()):
        """Without `cold`, processes are forked from a preloaded server, and the pauses before faults are shorter.

        With "auto" for `replicas`, their count changes from job to job, and `hosts` leave and join.
        """
        self.cold, self.longest_pause, self.start_up_seconds = cold, *((1, 6) if cold else (0.3, 0.5))
        self.folder, self.random, self.say, self.most_ranks = Path(folder), random.Random(seed), say, most_ranks
        self.any_replicas, self.replicas = replicas == "auto", 1 if replicas == "auto" else replicas
        self.recipe, self._hurried = self.folder / "recipe.yaml", self.folder / "hurried"
        self._hurried.mkdir()
        self.plant = None if cold else partial(hurry_on_request, self._hurried)
        self._on_hosts = soak_hosts.HostFaults(self, hosts) if hosts else None
        self.run, self.faults, self.seen = self.folder / "harmed", Counter(), Counter()
        self.ranks, self.owners, self.recompute = 2, [0, EXPERTS], "auto"
        self._levels = itertools.cycle(("selective", "true", "false", "offload", "auto"))
        recipe = {
            "model": str(tiny.save_mixture(self.folder / "model", "deepseek_v3", attention_dropout=0.1)),
            "steps": 100_000,  # Both runs are stopped at one step, once the faults are over.
            "precision": "fp32",
            "device": "cpu",
            "threads": 1,
            "data": {
                "train": str(tiny.write_rows(self.folder / "train.jsonl", tiny.random_rows(STEP_ROWS * 7, seed))),
                "eval": str(tiny.write_rows(self.folder / "eval.jsonl", tiny.random_rows(9, seed + 1))),
            },
            "batch": {"step_rows": STEP_ROWS},
            "optimizer": {"name": "muon", "lr": 0.003, "weight_decay": 0.1, "schedule": "cosine", "warmup_steps": 9},
            "moe": {"balance_loss": 0.01, "bias_rate": 0.001},
            "layout": {"replicas": replicas},
            "logging": {"eval_every_steps": 4},
        }
        self.recipe.write_text(json.dumps(recipe))

    def harm(self, kinds, faults):
        """Inject the kinds in shuffled order, over and over, until there have been that many faults and every kind."""
        self._timeout = "15s" if self.cold else "8m"
        deck = itertools.chain.from_iterable(self.random.sample(kinds, len(kinds)) for _ in itertools.count())
        host_kinds = (soak_hosts.JOINS, *soak_hosts.KINDS) if self._on_hosts else ()
        while self.faults.total() < faults or not all(map(self.faults.get, (*kinds, *_BETWEEN_JOBS, *host_kinds))):
            on_hosts = [self.faults[kind] for kind in host_kinds]
            behind = sum(on_hosts) < _SHARE_ON_HOSTS * self.faults.total()
            missing = self.faults.total() >= faults and not all(on_hosts)
            if on_hosts and (behind or missing) and ductile.History(self.run).newest():
                self._on_hosts.harm(_DEPARTURES)
            with self._start(self.SAVING) as job:
                while self._strike(job, next(deck)):
                    pass
            assert "Traceback" not in job.err, job.err
            self.seen["damaged checkpoints skipped"] += job.err.count("is skipped, and kept")
            self.seen["restarts by the launcher"] += job.err.count("Starting again")
            self.seen["steps written out by survivors"] += job.err.count("The survivors saved")
            self.seen["resumes inside a window"] += job.out.count("Resuming inside")
            self._change_layout()
            self._flip()

    def _start(self, *arguments):
        layout = f"layout.expert={len(self.owners) - 1}", f"layout.owners={self.owners}"
        layout += (f"layout.replicas={self.replicas}",) if self.replicas > 1 else ()
        flags = "--ranks", self.ranks, "--timeout", self._timeout, "--max-restarts", 9
        return self._job([*layout, f"recompute={self.recompute}", *flags, *arguments], self.run)

    def _job(self, arguments, output):
        return Job([*DUCTILE, "train", self.recipe, *arguments], output, cold=self.cold, plant=self.plant)

    def hurry(self, pids):
        """Make these ranks time out within a second of waiting, if they are forks."""
        for pid in pids:
            (self._hurried / str(pid)).touch()

    def _strike(self, job, kind):
        """Inject one fault and check what follows. Returns whether the launcher lives on."""
        pause, rank, number = self.random.random(), self.random.randrange(self.ranks), self.random.choice(STOPS)
        if kind == "frozen rank" and self.ranks == 1:  # Nobody would be waiting for it.
            return True
        starts = job.err.count("Starting again") + 1
        if "start-up" in kind:
            job.until(job.ranks)
            time.sleep(pause * self.start_up_seconds)
        else:
            job.until_it_trains(starts)
            time.sleep(pause * self.longest_pause)
        victim = job.ranks()[rank] if "rank" in kind else job.process.pid
        if "save" in kind:
            job.until(self._is_saving, poll=0.0005)
        done = len(job.steps())
        self.count(kind)
        send(victim, number if "signal" in kind else signal.SIGSTOP if "frozen" in kind else signal.SIGKILL)
        if "frozen" in kind:
            self.hurry(job.ranks().values())

        if "signal" in kind:
            assert job.wait() == 128 + number, job.err
            assert self.saved_step() == len(job.steps()), "a signal has lost a step"
        elif "launcher" in kind:
            job.wait()
            self.seen["kills that left a save unfinished"] += self._is_saving()
        else:
            job.until(lambda: job.err.count("Starting again") == starts)
            self.seen["kills that left a save unfinished"] += self._is_saving()
            assert f"rank {rank}" in job.err.splitlines()[-1], job.err
            if self.replicas > 1:
                assert self.saved_step() >= done, "a death has lost a finished step"
            return True
        return False

    def _is_saving(self):
        return any((self.run / "checkpoints").glob(".step-*/shard-*"))

    def saved_step(self):
        return ductile.Checkpoint(self.run).extra["position"]["step"]

    def _change_layout(self):
        if self.any_replicas and (replicas := self.random.choice((1, 1, 2, 3))) != self.replicas:
            self.count("change of the replica count")
            self.replicas = replicas
        if (ranks := self.random.choice(range(self.replicas, self.most_ranks + 1, self.replicas))) != self.ranks:
            self.count("change of the rank count")
        shards = ranks // self.replicas
        degree = self.random.choice([n for n in range(1, shards + 1) if shards % n == 0])
        owners = [0, *sorted(self.random.choices(range(EXPERTS + 1), k=degree - 1)), EXPERTS]
        if owners != self.owners:
            self.count("change of owners")
        self.count("change of recompute")
        self.ranks, self.owners, self.recompute = ranks, owners, next(self._levels)

    def _flip(self):
        """Maybe flip one bit anywhere in the newest checkpoint, provided that there is an intact one before it."""
        wanted, which, where = (self.random.random() for _ in range(3))
        newest = ductile.History(self.run).all()[-2:]
        if (wanted < 0.5 or not self.faults["flipped bit"]) and len(newest) == 2 and all(map(_is_whole, newest)):
            files = sorted(path for path in newest[1].rglob("[!.]*") if path.is_file())
            data = bytearray((path := files[int(which * len(files))]).read_bytes())
            byte, bit = divmod(int(where * len(data) * 8), 8)
            data[byte] ^= 1 << bit
            path.write_bytes(data)
            self.count("flipped bit")

    def count(self, kind):
        self.faults[kind] += 1
        for old in self._hurried.iterdir():  # Process ids are used again.
            old.unlink()
        self.say(f"{self.faults.total():4}  {kind}")

    def compare(self):
        """Take the harmed run to the end of a step, and a calm one to the same. Returns that step."""
        ranks = ["--ranks", self.replicas] if self.replicas > 1 and not self.any_replicas else []
        stop = [*ranks, "--stop-after-microbatches"]
        with self._job([*stop, 0], self.run) as job:
            assert job.wait() == 0, job.err
        self.seen["damaged checkpoints skipped"] += job.err.count("is skipped, and kept")
        position = ductile.Checkpoint(self.run).extra["position"]
        steps = position["step"] + 2
        with self._job([*stop, steps * STEP_ROWS - position["row"]], self.run) as job:
            assert job.wait() == 0, job.err
        with self._job([*stop, steps * STEP_ROWS], self.folder / "calm") as calm:
            assert calm.wait() == 0, calm.err

        assert job.steps() == list(range(1, steps + 1))
        assert _metrics(self.run) == _metrics(calm.output)
        ours, theirs = ductile.Checkpoint(self.run), ductile.Checkpoint(calm.output)
        assert ours.keys() == theirs.keys() and ours.extra["position"] == theirs.extra["position"]
        assert_same_bits(*({key: each.tensor(key) for key in each.stored} for each in (ours, theirs)))
        assert len([*self.run.glob("checkpoints/*.damaged-*")]) >= self.seen["damaged checkpoints skipped"] > 0
        return steps


def _is_whole(path):
    try:
        return not ductile.Checkpoint(path).verify()
    except ductile.DamagedError:
        return False


def _metrics(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300, help="at least this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replicas", default="auto", choices=("auto", "1", "2"), help="a number keeps to one host")
    parser.add_argument("--folder", help="a new folder to keep the runs in")
    parser.add_argument("--cold", action="store_true", help="start a new interpreter for each process, which is slow")
    arguments, started = parser.parse_args(), time.monotonic()
    replicas = "auto" if arguments.replicas == "auto" else int(arguments.replicas)
    with tempfile.TemporaryDirectory() as temporary, network(_HOSTS) if replicas == "auto" else nullcontext() as hosts:
        (folder := Path(arguments.folder or temporary)).mkdir(exist_ok=not arguments.folder)

        def say(line):
            print(f"{time.monotonic() - started:5.0f} s {line}", flush=True)

        soak = Soak(folder, arguments.seed, replicas, say=say, cold=arguments.cold, hosts=hosts)
        soak.harm(KINDS, arguments.faults)
        steps = soak.compare()
    for what, count in (*sorted(soak.faults.items()), *soak.seen.items()):
        print(f"{what:45}{count:5}")
    minutes = (time.monotonic() - started) / 60
    print(f"Same bits after {soak.faults.total()} faults, and each of {steps} steps logged once, in {minutes:.0f} min")


if __name__ == "__main__":
    try:
        main()
    except NoNamespaces as error:
        raise SystemExit(f"{error}. To soak on one host, pass --replicas 1 or --replicas 2") from None
