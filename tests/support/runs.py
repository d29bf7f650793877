"""Running `ductile train`'s loop on the pool's ranks."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import pytest

import ductile
from ductile.launch.worker import quieten_libraries, train
from ductile.recipe.parser import read_recipe
from ductile.training.callbacks.reporter import Reporter
from ductile.training.job import Request
from tests.support import tiny
from tests.support.toy import assert_same_bits

TIMINGS = ("seconds", "update_seconds", "peak_memory_mb", "mfu")

_shared_runs = {}


@functools.cache
def _shared_folder():
    return tempfile.TemporaryDirectory(prefix="ductile-runs-")


def slow_except(quick, cases):
    """Return `cases`, which are tuples of test parameters, with all but those in `quick` marked slow."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in cases]


class Lines(Reporter):
    def __init__(self):
        self.lines = []

    def say(self, line):
        self.lines.append(line)

    warn = say


def train_here(group, recipe, overrides, **request):
    quieten_libraries()
    reporter = Lines()
    try:
        train(Request(read_recipe(recipe, overrides), **request), group, reporter)
    except ductile.DuctileError as error:
        return error
    return "\n".join(reporter.lines)


class Runs:
    """Runs of one recipe, each in a folder of its own name."""

    def __init__(self, ranks, folder, model, rows=None):
        self.ranks, self.folder = ranks, Path(folder)
        self.data = tiny.write_rows(self.folder / "rows.jsonl", rows or tiny.random_rows(37))
        self.recipe = self.folder / "recipe.yaml"
        self.recipe.write_text(
            f"model: {model}\noutput: {self.folder / 'run'}\nsteps: 4\nprecision: fp32\ndevice: cpu\nthreads: 1\n"
            f"data: {{train: {self.data}}}\nbatch: {{step_rows: 6}}\n"
            "optimizer: {lr: 1e-2, weight_decay: 0.1, schedule: cosine, warmup_steps: 2}\n"
        )

    def train(self, name, world, *overrides, stop=None, accept=False):
        """Return what rank 0 printed. An error must be the same on every rank, and is raised."""
        overrides = (f"output={self.folder / name}", *overrides)
        results = self.ranks.run(world, train_here, self.recipe, overrides, microbatches=stop, accept_changes=accept)
        if any(isinstance(result, Exception) for result in results):
            assert len({repr(result) for result in results}) == 1
            raise results[0]
        return results[0]

    def train_once(self, name, world, *overrides, stop=None):
        """Like `train` into a new folder, but copy the run if a test of this session has already made the same one.

        The model's folder, and any file that an override names, must not change during the session.
        """
        recipe = self.recipe.read_text().splitlines()
        recipe = tuple(line.replace(str(self.data), "") for line in recipe if not line.startswith("output:"))
        key = type(self), recipe, self.data.read_bytes(), world, overrides, stop
        if key in _shared_runs:
            shutil.copytree(_shared_runs[key], self.folder / name)
        else:
            self.train(name, world, *overrides, stop=stop)
            _shared_runs[key] = shutil.copytree(self.folder / name, Path(_shared_folder().name, str(len(_shared_runs))))

    def metrics(self, name):
        lines = map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        return [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines]

    def tensors(self, name, prefix=""):
        checkpoint = ductile.Checkpoint(self.folder / name)
        return {key.removeprefix(prefix): checkpoint.tensor(key) for key in checkpoint.stored if key.startswith(prefix)}


def assert_same_run(runs, name, other="unbroken"):
    assert_same_bits(runs.tensors(name), runs.tensors(other))
    assert runs.metrics(name) == runs.metrics(other)


def layout(degree, owners=None):
    return f"layout={{expert: {degree}, owners: {owners or 'null'}}}"


HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 6, "intermediate_size": 28}
