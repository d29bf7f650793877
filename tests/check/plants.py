"""Faults and settings that tests plant in the ranks of `ductile check`. Each of `PLANTS` makes a patch."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import ductile
from ductile.check import recipes
from ductile.parallel import kernel_setup

SPOILED = "model.layers.1.mlp.down_proj.weight"
_SMALL = replace(recipes.CPU_SIZES, hidden=32, head_dim=16, experts=3)


def _layout_dependent_step(self, gradients, plain=ductile.Optimizer.step, **options):
    """The last update of one tensor depends on the rank count."""
    norm = plain(self, gradients, **options)
    if SPOILED in self._states and self._states[SPOILED].clock == 4:
        self.model.pieces[SPOILED].mul_(1 + 1e-6 * self.model.group.world)
    return norm


PLANTS = {
    "layout": lambda: mock.patch.object(ductile.Optimizer, "step", _layout_dependent_step),
    "kernel": lambda: mock.patch.object(
        kernel_setup, "prove", lambda *_: {"good": None, "bad": "bad failed its trial"}
    ),
    "small": lambda: mock.patch.object(recipes, "GPU_SIZES", _SMALL),
    None: nullcontext,
}


def plant_for_good(name):
    PLANTS[name]().start()
