"""One call of a function that drops what autograd saves, and runs again when backward first needs any of it.

This is the scheme of torch's non-reentrant checkpoint: backward runs on the first call's graph, and the second call
only refills its saved tensors. Ours can also keep the kernels' results, and take its input from host memory.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ductile.errors import InputError
from ductile.parallel.recompute.kept_results import KeptResults, ran_differently
from ductile.transport.device import generator_of

R = TypeVar("R")


class _Refilled(BaseException):
    """Ends the second call once it has saved its last tensor. No `except Exception` in a model catches it."""


class _Saved:
    """What autograd holds in the place of a saved tensor, and frees after that tensor's node has run."""

    __slots__ = "__weakref__", "tensor"

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor


class Recomputation:
    """`name` says what is recomputed, for errors. If `selective`, matmul and attention results are kept."""

    def __init__(self, name: str, device: torch.device, *, selective: bool) -> None:
        self._name, self._surroundings = name, _Surroundings(device)
        self._results = KeptResults(name) if selective else None
        self._saved: list[tuple[weakref.ref[_Saved], torch.Size, torch.dtype]] = []
        self._again: Callable[[], object] | None = None

    def run(self, first: Callable[[], R], again: Callable[[], object]) -> R:
        """Call `first`. Backward will call `again`, which must repeat its operations on the same values."""
        try:
            with saved_tensors_hooks(self._pack, self._unpack), self._keeping():
                output = first()
        finally:  # The tensors are held until here, because the function may take gradients itself.
            tensors = self._take_tensors()
        if self._results:
            self._results.seal(tensors, output)
        self._again = again
        return output

    def _keeping(self) -> AbstractContextManager[None]:
        return self._results.active() if self._results else nullcontext()

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        self._saved.append((weakref.ref(saved), tensor.shape, tensor.dtype))
        if self._results:
            self._results.note_save()
        return saved

    def _take_tensors(self) -> list[Tensor]:
        tensors = []
        for reference, _, _ in self._saved:
            if (saved := reference()) and saved.tensor is not None:
                tensors.append(saved.tensor)
                saved.tensor = None
        return tensors

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.tensor is None and self._again:
            self._recompute(self._again)
        if saved.tensor is None:
            raise ran_differently(self._name)
        return saved.tensor

    def _recompute(self, again: Callable[[], object]) -> None:
        waiting, self._again = self._saved[::-1], None

        def refill(tensor: Tensor) -> Tensor:
            if not waiting or waiting[-1][1:] != (tensor.shape, tensor.dtype):
                raise ran_differently(self._name)
            tensor = tensor.detach()
            if saved := waiting.pop()[0]():
                saved.tensor = tensor
            if not waiting:
                raise _Refilled
            return tensor

        with (
            self._surroundings.restored(),
            torch.enable_grad(),
            saved_tensors_hooks(refill, lambda tensor: tensor),
            suppress(_Refilled),
            self._keeping(),
        ):
            again()
        if waiting:
            raise ran_differently(self._name)
        if self._results:
            self._results.require_all_taken()


class _Surroundings:
    """What a call depends on, apart from its arguments: the random generators, autocast and the default device."""

    def __init__(self, device: torch.device) -> None:
        devices = {torch.device("cpu"), *([] if device.type == "meta" else [device])}
        self._random = {(generator := generator_of(each)): generator.get_state() for each in devices}
        self._autocast = {
            each.type: (torch.get_autocast_dtype(each.type), torch.is_autocast_enabled(each.type)) for each in devices
        }
        self._cached, self._default = torch.is_autocast_cache_enabled(), torch.get_default_device()

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Keeps the bits: dropout draws the same masks again, and the generators then go on from where they were.
            for generator, state in self._random.items():
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for kind, (dtype, enabled) in self._autocast.items():
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, self._cached))
            if self._default != torch.get_default_device():
                stack.enter_context(self._default)
            yield


def input_changed(name: str) -> InputError:
    return InputError(
        f"an input of {name} was changed in place, so it cannot be recomputed. Change a copy, or turn recompute off"
    )
