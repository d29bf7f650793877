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
from functools import partial
from pathlib import Path

import ductile
from tests.support import tiny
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
_BETWEEN_JOBS = "change of the rank count", "change of owners", "flipped bit"


class Soak:
    def __init__(self, folder, seed, replicas=1, most_ranks=4, say=print, cold=True):
        """Without `cold`, processes are forked from a preloaded server, and the pauses before faults are shorter."""
        self.cold, self.longest_pause, self.start_up_seconds = cold, *((1, 6) if cold else (0.3, 0.5))
        self.folder, self.random, self.replicas, self.say = Path(folder), random.Random(seed), replicas, say
        self.rank_counts = range(replicas, most_ranks + 1, replicas)
        self.run, self.faults, self.seen = self.folder / "harmed", Counter(), Counter()
        self.ranks, self.owners = max(2, replicas), [0, EXPERTS]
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
        (self.folder / "recipe.yaml").write_text(json.dumps(recipe))

    def harm(self, kinds, faults):
        """Inject the kinds in shuffled order, over and over, until there have been that many faults and every kind."""
        self._timeout = "15s" if "frozen rank" in kinds else "30m"  # A busy machine can reach a short one.
        deck = itertools.chain.from_iterable(self.random.sample(kinds, len(kinds)) for _ in itertools.count())
        while self.faults.total() < faults or not all(self.faults[kind] for kind in (*kinds, *_BETWEEN_JOBS)):
            with self._start("checkpoint={every_steps: 3, every_minutes: 0.005, keep: 3}") as job:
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
        flags = "--ranks", self.ranks, "--timeout", self._timeout, "--max-restarts", 9
        return self._job([*layout, *flags, *arguments], self.run)

    def _job(self, arguments, output):
        return Job([*DUCTILE, "train", self.folder / "recipe.yaml", *arguments], output, cold=self.cold)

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
        self._count(kind)
        send(victim, number if "signal" in kind else signal.SIGSTOP if "frozen" in kind else signal.SIGKILL)

        if "signal" in kind:
            assert job.wait() == 128 + number, job.err
            assert self._saved_step() == len(job.steps()), "a signal has lost a step"
        elif "launcher" in kind:
            job.wait()
            self.seen["kills that left a save unfinished"] += self._is_saving()
        else:
            job.until(lambda: job.err.count("Starting again") == starts)
            self.seen["kills that left a save unfinished"] += self._is_saving()
            assert f"rank {rank}" in job.err.splitlines()[-1], job.err
            if self.replicas > 1:
                assert self._saved_step() >= done, "a death has lost a finished step"
            return True
        return False

    def _is_saving(self):
        return any((self.run / "checkpoints").glob(".step-*/shard-*"))

    def _saved_step(self):
        return ductile.Checkpoint(self.run).extra["position"]["step"]

    def _change_layout(self):
        if (ranks := self.random.choice(self.rank_counts)) != self.ranks:
            self._count("change of the rank count")
        shards = ranks // self.replicas
        degree = self.random.choice([n for n in range(1, shards + 1) if shards % n == 0])
        owners = [0, *sorted(self.random.choices(range(EXPERTS + 1), k=degree - 1)), EXPERTS]
        if owners != self.owners:
            self._count("change of owners")
        self.ranks, self.owners = ranks, owners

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
            self._count("flipped bit")

    def _count(self, kind):
        self.faults[kind] += 1
        self.say(f"{self.faults.total():4}  {kind}")

    def compare(self):
        """Take the harmed run to the end of a step, and a calm one to the same. Returns that step."""
        stop = [*["--ranks", self.replicas] * (self.replicas > 1), "--stop-after-microbatches"]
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
    parser.add_argument("--faults", type=int, default=100, help="at least this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replicas", type=int, default=1, choices=(1, 2))
    parser.add_argument("--folder", help="a new folder to keep the runs in")
    parser.add_argument("--fork", action="store_true", help="fork processes from a preloaded server, which is quicker")
    arguments, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(arguments.folder or temporary)).mkdir(exist_ok=not arguments.folder)
        soak = Soak(folder, arguments.seed, arguments.replicas, say=partial(print, flush=True), cold=not arguments.fork)
        soak.harm(KINDS, arguments.faults)
        steps = soak.compare()
    for what, count in (*sorted(soak.faults.items()), *soak.seen.items()):
        print(f"{what:45}{count:5}")
    minutes = (time.monotonic() - started) / 60
    print(f"Same bits after {soak.faults.total()} faults, and each of {steps} steps logged once, in {minutes:.0f} min")


if __name__ == "__main__":
    main()
