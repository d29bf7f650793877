"""The results of matmuls and attention, which selective recompute keeps so that it need not repeat them.

A dispatch mode sees torch's operators. Our kernels are not operators, so their autograd functions call
`kernels.autograd.kept`. Both kinds of result go into one list, and the recomputation takes them in the same order.

An unknown autograd function may run a kernel that changes its input in place, unseen by torch, as Liger's RoPE does. A
kept result would then be changed twice. So a call that used such a function keeps only the results of its experts.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.internals import (
    TorchDispatchMode,
    functions_behind,
    next_node_number,
    tree_leaves,
    tree_map_only,
    versioned_alias,
    write_count,
    writes_in_place,
    written_by,
)
from ductile.kernels.autograd import keeper
from ductile.transport.device import generator_of

Kind = Literal["view", "write", "matmul", "batched matmul", "attention", "attention library", "other"]

_ATTENTION = "flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"
_KINDS: dict[str, Kind] = {
    **{f"aten::{name}": "matmul" for name in ("mm", "addmm", "_grouped_mm", "_scaled_mm")},
    **{f"aten::{name}": "batched matmul" for name in ("bmm", "baddbmm")},
    **{f"aten::_scaled_dot_product_{name}": "attention" for name in _ATTENTION},
    "flash_attn::_flash_attn_forward": "attention library",
    "flash_attn::_flash_attn_varlen_forward": "attention library",
    "flash_attn_3::_flash_attn_forward": "attention library",
    "flash_attn_3::fwd": "attention library",
}
_KNOWN_PACKAGES = "ductile", "torch", "flash_attn", "flash_attn_3", "flash_attn_interface"


@functools.cache
def _kind_of(operator: Any) -> Kind:
    name = operator.name()  # It names any overload, so those with an `out` argument are not in the table.
    if name in _KINDS:
        return _KINDS[name]
    return (
        "view" if operator.is_view else "write" if writes_in_place(operator) or name.startswith("c10d::") else "other"
    )


def _is_costly(kind: Kind, args: Sequence[Any]) -> bool:
    """Whether an operator's result is kept. Without gradients, as inside an autograd function, it may be scratch."""
    if kind == "batched matmul":  # One that is larger than both its operands holds attention scores.
        (rows, inner), columns = args[-2].shape[1:], args[-1].shape[2]
        return torch.is_grad_enabled() and inner >= min(rows, columns)
    return kind == "attention library" or (kind in ("matmul", "attention") and torch.is_grad_enabled())


def ran_differently(name: str) -> InputError:
    return InputError(
        f"{name} ran other operations when it was recomputed in backward than in the forward pass. Let it depend only "
        "on its inputs and its weights, or turn recompute off"
    )


class _Held:
    """One tensor of a result. Once it is dropped, only its layout is left."""

    def __init__(self, tensor: Tensor, made: int) -> None:
        self.tensor: Tensor | None = versioned_alias(tensor)
        self.made, self.version = made, 0
        self._layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    def unset(self) -> Tensor:
        shape, strides, dtype, device = self._layout
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


@dataclass(frozen=True, eq=False)
class _Result:
    call: object  # what was computed, and on which shapes
    value: Any  # with a `_Held` in the place of each tensor
    random_state: Tensor | None  # the generator's, after the call
    collective: bool


class KeptResults(TorchDispatchMode):
    """The costly results of one call of a unit. Run the call under `active`, then `seal`, and later recompute it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._results: deque[_Result | None] = deque()  # None stands for a result that will be computed again.
        self._first_node = next_node_number()
        self._by_storage: dict[int, list[_Held]] = {}
        self._sealed = self._inside = self._adding = False
        self._clock = 0  # how many operations have computed something
        self._at_last_save = 0, 0  # the clock, and the number of results

    @contextmanager
    def active(self) -> Iterator[None]:
        token = keeper.set(self)
        try:
            with self:
                yield
        finally:
            keeper.reset(token)

    def note_save(self) -> None:
        """Autograd is saving a tensor. The recomputation will stop at the last such moment."""
        self._at_last_save = self._clock, len(self._results)

    def seal(self, saved: Sequence[Tensor], output: object) -> None:
        """End the forward pass, and drop what no saved tensor depends on, such as the last matmul's result."""
        clock, count = self._at_last_save
        while len(self._results) > count:
            self._results.pop()
        functions = functions_behind([t for t in tree_leaves(output) if isinstance(t, Tensor)], self._first_node)
        if any(function.__module__.partition(".")[0] not in _KNOWN_PACKAGES for function in functions):
            self._results = deque(result if result and result.collective else None for result in self._results)
        storages = {_storage_of(tensor) for tensor in saved}
        for storage, holders in self._by_storage.items():
            for held in holders:
                assert held.tensor is not None
                held.version = write_count(held.tensor)
                if held.made >= clock and storage not in storages:
                    held.tensor = None
        self._by_storage, self._sealed = {}, True

    def require_all_taken(self) -> None:
        if self._results:
            raise ran_differently(self._name)

    def keep(self, compute: Callable[..., Any], arguments: tuple[Any, ...], random: bool, collective: bool) -> Any:
        if self._inside:
            return compute(*arguments)
        return self._once(compute.__qualname__, lambda: compute(*arguments), arguments, random, collective)

    @contextmanager
    def adding_to(self, out: Tensor) -> Iterator[None]:
        holders = self._by_storage.get(_storage_of(out), [])
        self._adding = not self._inside and self._once("adding", lambda: bool(holders), (out,), random=False)
        try:
            yield
        finally:
            for held in holders:
                held.made = self._clock
            self._adding = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._inside or (kind := _kind_of(operator)) == "view":
            return operator(*args, **kwargs)
        if _is_costly(kind, args):
            random = torch.Tag.nondeterministic_seeded in operator.tags or kind == "attention library"
            return self._once(operator, lambda: operator(*args, **kwargs), args, random)
        if kind == "write" and self._sealed and self._adding:
            return args[0]
        if kind == "write" and not self._adding:
            self._copy_before_write(written_by(operator, args, kwargs))
        self._clock += 1
        return operator(*args, **kwargs)

    def _once(
        self, what: object, compute: Callable[[], Any], arguments: Sequence[Any], random: bool, collective: bool = False
    ) -> Any:
        """Compute a result and keep it. In the recomputation, hand it back instead."""
        call = what, [argument.shape for argument in arguments if isinstance(argument, Tensor)]
        # Keeps the bits: what follows a skipped call draws the random numbers that it drew the first time.
        generator = generator_of(arguments[0].device) if random and not arguments[0].is_meta else None
        if self._sealed:
            if not self._results:
                raise ran_differently(self._name)
            if (result := self._results.popleft()) is None:
                with self._unseen():
                    return compute()
            if result.call != call:
                raise ran_differently(self._name)
            if generator is not None and result.random_state is not None:
                generator.set_state(result.random_state)
            return tree_map_only(_Held, self._hand_back, result.value)
        with self._unseen():
            value = compute()
            self._clock += 1
            held = tree_map_only(Tensor, self._hold, value)
        self._results.append(_Result(call, held, None if generator is None else generator.get_state(), collective))
        return value

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        self._inside = True
        try:
            yield
        finally:
            self._inside = False

    def _hold(self, tensor: Tensor) -> _Held:
        held = _Held(tensor, self._clock)
        if self._adding:
            held.tensor = None
        else:
            self._by_storage.setdefault(_storage_of(tensor), []).append(held)
        return held

    def _hand_back(self, held: _Held) -> Tensor:
        if held.tensor is None:
            return held.unset()
        if write_count(held.tensor) != held.version:
            raise InputError(
                f"the result of a matmul in {self._name} was changed in place after it had returned, so selective "
                "recompute cannot use it. Change a copy, or use another level of recompute"
            )
        return held.tensor

    def _copy_before_write(self, written: Sequence[Tensor]) -> None:
        """Keep a copy of any result that the unit is about to change, since the recomputation will change it again."""
        for tensor in written:
            for held in self._by_storage.pop(_storage_of(tensor), ()):
                assert held.tensor is not None
                held.tensor = held.unset().copy_(held.tensor)
                self._by_storage[_storage_of(held.tensor)] = [held]


def _storage_of(tensor: Tensor) -> int:
    """An id of the tensor's memory, which is unique while the tensor lives. A meta tensor has one, but no address."""
    return id(tensor.untyped_storage() if tensor.layout == torch.strided else tensor)
