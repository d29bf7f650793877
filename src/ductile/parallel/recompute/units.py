"""Running a model's units at a level of `recompute`."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import torch

from ductile.errors import InputError
from ductile.parallel.recompute.host_inputs import HostInputs
from ductile.parallel.recompute.recomputation import Recomputation, watch_for_writes
from ductile.state.levels import Recompute


def require_level(recompute: object) -> None:
    if recompute not in get_args(Recompute):
        raise InputError(f'recompute must be False, "selective", True or "offload", not {recompute!r}')


class Recomputer:
    """Wraps the forward of each of a model's units in activation checkpointing."""

    def __init__(self, level: Recompute, device: torch.device) -> None:
        self.level, self._device = level, device
        self._on_host = HostInputs(device) if level == "offload" and device.type != "cpu" else None

    def wrap(self, forward: Callable[..., Any], name: str, *, last: bool) -> Callable[..., Any]:
        """Backward starts with the `last` unit, so its input stays on the device."""
        name = f"the unit {name}"

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
            # Another input, such as a mask, is usually shared by all the units, and would stay on the device anyway.
            key = next((key for key, value in arguments.items() if isinstance(value, torch.Tensor)), None)
            stored = None
            if self._on_host and key is not None:
                stored = self._on_host.store(arguments.pop(key), name, move=not last)
            require_unchanged, count = watch_for_writes(name, [*arguments.values()]), len(args)

            def again() -> None:
                require_unchanged()
                given = arguments if stored is None or key is None else {**arguments, key: stored.take()}
                forward(
                    *(given[index] for index in range(count)), **{k: v for k, v in given.items() if isinstance(k, str)}
                )

            recomputation = Recomputation(name, self._device, selective=self.level == "selective")
            return recomputation.run(lambda: forward(*args, **kwargs), again)

        return run

    def end_round(self) -> None:
        if self._on_host:
            self._on_host.end_round()
