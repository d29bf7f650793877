"""Running a model's units at a level of `recompute`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.internals import tree_leaves, write_count
from ductile.parallel.recompute.host_inputs import HostInputs, StoredInput
from ductile.parallel.recompute.recomputation import Recomputation, input_changed
from ductile.state.levels import Recompute


def require_level(recompute: object) -> None:
    if recompute not in get_args(Recompute):
        raise InputError(f'recompute must be False, "selective", True or "offload", not {recompute!r}')


class Recomputer:
    """Wraps the forward of each of a model's units in activation checkpointing."""

    def __init__(self, level: Recompute, device: torch.device) -> None:
        self._level, self._device = level, device
        self._on_host = HostInputs(device) if level == "offload" and device.type != "cpu" else None

    def wrap(self, forward: Callable[..., Any], name: str, *, last: bool) -> Callable[..., Any]:
        """Backward starts with the `last` unit, so its input stays on the device."""
        name = f"the unit {name}"

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            call = _Call(forward, args, kwargs, name)
            if self._on_host:
                call.store_input(self._on_host, move=not last)
            recomputation = Recomputation(name, self._device, selective=self._level == "selective")
            return recomputation.run(lambda: forward(*args, **kwargs), call.repeat)

        return run

    def end_round(self) -> None:
        if self._on_host:
            self._on_host.end_round()


class _Call:
    """A unit's arguments, held for its second call. Its input is the first tensor among them.

    Any other tensor, such as a mask, is usually shared by all the units, and would stay on the device anyway.
    """

    def __init__(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> None:
        self._forward, self._name, self._positional = forward, name, len(args)
        self._arguments: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        tensors = {key: a for key, a in self._arguments.items() if isinstance(a, Tensor) and not a.is_inference()}
        self._input = next(iter(tensors), None)
        self._versions = {key: write_count(a) for key, a in tensors.items() if key == self._input or a.requires_grad}
        self._stored: StoredInput | None = None

    def store_input(self, on_host: HostInputs, *, move: bool) -> None:
        if self._input is not None:
            tensor = self._arguments.pop(self._input)
            # A tensor that is given twice would stay on the device anyway, and the unit may ask if the two are one.
            move &= not any(tensor is other for other in tree_leaves(self._arguments))
            self._stored = on_host.store(tensor, self._name, move=move)
            del self._versions[self._input]

    def repeat(self) -> None:
        if any(write_count(self._arguments[key]) != version for key, version in self._versions.items()):
            raise input_changed(self._name)
        given: dict[Any, Any] = self._arguments | ({self._input: self._stored.take()} if self._stored else {})
        self._forward(*[given.pop(index) for index in range(self._positional)], **given)
