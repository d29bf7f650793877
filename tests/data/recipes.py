"""Reading a recipe's data, and training on it, in this process."""

import re

import torch

from ductile import Checkpoint
from ductile.checkpoint.diff import ABOUT
from ductile.cli.data import data_lines
from ductile.recipe.parser import read_recipe
from ductile.training.job import Request
from ductile.training.prepare import prepare
from tests.data.support import jsonl
from tests.support.runs import train_here


class Project:
    """The current folder, with a recipe that leaves all of `data` but `train` at its defaults."""

    def __init__(self, folder, model, group):
        self.folder, self.group, self.path = folder, group, folder / "recipe.yaml"
        self.path.write_text(
            f"model: {model}\noutput: run\nsteps: 1\nprecision: fp32\ndevice: cpu\nthreads: 1\n"
            "data: {train: rows.jsonl}\nbatch: {step_rows: 1}\n"
        )

    def write(self, name, *rows):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(jsonl(*rows))

    def recipe(self, *overrides):
        return read_recipe(self.path, overrides)

    def job(self, *overrides, **request):
        return prepare(Request(self.recipe(*overrides), **request), 1, torch.device("cpu"))

    def shown(self, *overrides):
        """What `ductile data` prints."""
        return re.sub(" +", " ", "\n".join(data_lines(self.recipe(*overrides), 1)))

    def train(self, *overrides, **request):
        said = train_here(self.group, self.path, overrides, **request)
        if isinstance(said, Exception):
            raise said
        return said

    def saved(self, run="run"):
        return Checkpoint(self.folder / run).extra[ABOUT]
