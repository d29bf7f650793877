"""Running a model's own code on a sample, without affecting the model or the training run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ductile.internals import own_buffers, own_children, own_parameters


@contextmanager
def probing() -> Iterator[None]:
    """A context for running a sample on the CPU in fp32, whatever the caller's default device and autocast are."""
    # Keeps the bits: a probe may run inside a microbatch, and must not change the random state of its dropout.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        yield


def shallow_copy(module: nn.Module) -> Any:
    """A module whose parameters, buffers and children can be replaced without changing the original's."""
    twin = copy.copy(module)
    tables = own_parameters(module), own_buffers(module), own_children(module)
    vars(twin).update({name: dict(value) for name, value in vars(module).items() if any(value is t for t in tables)})
    vars(twin).pop("forward", None)  # A forward that was set on the original would use the original's tensors.
    return twin
