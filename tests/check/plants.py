"""Faults and settings that tests plant in the ranks of `ductile check`. Each of `PLANTS` makes a patch."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import ductile
from ductile.check import recipes, runs
from ductile.parallel import kernel_setup
from ductile.parallel.recompute.recomputation import Recomputation

SPOILED = "model.layers.1.mlp.down_proj.weight"
_SMALL = replace(recipes.CPU_SIZES, hidden=32, head_dim=16, experts=3)


def _layout_dependent_step(self, gradients, plain=ductile.Optimizer.step, **options):
    """The last update of one tensor depends on the rank count."""
    norm = plain(self, gradients, **options)
    if SPOILED in self._states and self._states[SPOILED].clock == 4:
        self.model.pieces[SPOILED].mul_(1 + 1e-6 * self.model.group.world)
    return norm


def _spoiled_recomputation(*, selective):
    """At that level, backward gets slightly wrong activations."""

    def unpack(self, saved, plain=Recomputation._unpack):
        tensor = plain(self, saved)
        return tensor * 1.01 if bool(self._results) == selective and tensor.is_floating_point() else tensor

    return mock.patch.object(Recomputation, "_unpack", unpack)


@contextmanager
def _small_gpu_job():
    """The simulated GPU's peak is that of its whole process, which says nothing of what offload needs."""
    with mock.patch.object(recipes, "GPU_SIZES", _SMALL), mock.patch.object(runs, "_HOST_BYTES_A_GPU_BYTE", 0):
        yield


PLANTS = {
    "selective": lambda: _spoiled_recomputation(selective=True),
    "recompute": lambda: _spoiled_recomputation(selective=False),
    "layout": lambda: mock.patch.object(ductile.Optimizer, "step", _layout_dependent_step),
    "kernel": lambda: mock.patch.object(
        kernel_setup, "prove", lambda *_: {"good": None, "bad": "bad failed its trial"}
    ),
    "small": _small_gpu_job,
    None: nullcontext,
}


def plant_for_good(name):
    PLANTS[name]().start()
