"""Random initial weights, with each rank drawing only its own pieces.

The module's own initialiser runs once on meta tensors, and its writes are recorded. Fills and normal or uniform draws
can then be replayed for any fixed-size chunk alone. For anything else the initialiser runs again on that one whole
parameter.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ductile.errors import InputError
from ductile.internals import (
    TorchDispatchMode,
    own_buffers,
    own_parameters,
    parameter_reset,
    swap_parameters,
    writes_in_place,
)
from ductile.layout.copy import Fill, copy_from_whole, copy_overlap
from ductile.layout.overlap import overlaps
from ductile.layout.piece import Box, Shape, Span
from ductile.nn.seeds import derive_seed

Initialise = Callable[[nn.Module], None]
Construct = Callable[[Collection[str]], Mapping[str, Tensor]]

_CHUNK = 1 << 18
_REPLAYABLE = {"normal_": (0.0, 1.0), "uniform_": (0.0, 1.0), "fill_": (0.0,), "zero_": ()}  # with default arguments


@dataclass(frozen=True)
class _Write:
    module: nn.Module  # the module whose initialiser made this write
    op: str | None  # None if it cannot be replayed by chunk
    start: int
    stop: int
    arguments: tuple[float, ...]


class _Recorder(TorchDispatchMode):
    def __init__(self, shells: dict[str, Tensor]) -> None:
        super().__init__()
        self._names = {shell.untyped_storage(): name for name, shell in shells.items()}
        self.writes: dict[str, list[_Write]] = defaultdict(list)
        self.module = nn.Module()

    def note(self, target: Tensor, op: str | None = None, given: tuple[Any, ...] = ()) -> bool:
        """Record a write, if it is to a parameter."""
        if (name := self._names.get(target.untyped_storage())) is None:
            return False
        start, stop = int(target.storage_offset()), int(target.storage_offset()) + target.numel()
        if op in _REPLAYABLE and target.is_contiguous() and all(type(argument) in (int, float) for argument in given):
            self.writes[name].append(_Write(self.module, op, start, stop, (*given, *_REPLAYABLE[op][len(given) :])))
        else:
            self.writes[name].append(_Write(self.module, None, start, stop, ()))
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = (kwargs or {}).get("out", args[0] if args else None)
        op = func.overloadpacket.__name__
        if writes_in_place(func) and isinstance(target, Tensor) and self.note(target, op, tuple(args[1:])):
            return target
        return func(*args, **(kwargs or {}))


class _SkipDetector(TorchFunctionMode):
    """An initialiser that asks whether a tensor is meta, as `trunc_normal_` does, is about to skip a write."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.is_meta:
            self._recorder.note(args[0])
        return func(*args, **(kwargs or {}))


def _reset_parameters(module: nn.Module) -> None:
    if reset := parameter_reset(module):
        reset()


def random_weights(
    module: nn.Module, seed: int, initialise: Initialise = _reset_parameters, construct: Construct | None = None
) -> Fill:
    """The `weights` argument of `shard` for a module on the meta device. Values depend on the seed and the name alone.

    `initialise` is applied to each submodule, children first, and by default calls its `reset_parameters`.
    `construct` gives whole values for the parameters that it never writes.
    """
    shells: dict[str, Tensor] = {name: torch.empty(p.shape, device="meta") for name, p in module.named_parameters()}
    recorder = _Recorder(shells)
    structure = {member: dict(own_parameters(member)) for member in module.modules()}  # `adapt` may change it

    def record(member: nn.Module) -> None:
        recorder.module = member
        initialise(member)

    with _substituted(module, structure, shells, seed), recorder, _SkipDetector(recorder):
        module.apply(record)
    unwritten = [name for name in shells if not recorder.writes[name]]
    constructed = construct(unwritten) if construct and unwritten else {}

    def fill(name: str, span: Span, out: Tensor) -> None:
        shape, writes = tuple(shells[name].shape), recorder.writes[name]
        numel = shells[name].numel()
        covering = [i for i, write in enumerate(writes) if write.op and write.stop - write.start == numel]
        if covering and all(write.op for write in writes[covering[-1] :]):
            _replay(writes[covering[-1] :], (seed, name), Box.whole(shape), span, out)
        elif name in constructed:
            copy_from_whole(constructed[name], span, out)
        elif numel:
            whole = torch.full(shape, torch.nan, device="cpu")
            path = name.split(".")
            parents = [module.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path)))]
            # An initialiser may compute one parameter on the device of another, so small neighbours are real too.
            beside = {
                other: torch.zeros(shell.shape, device="cpu")
                for other, shell in shells.items()
                if other.split(".")[:-1] == path[:-1] and shell.numel() <= _CHUNK
            }
            with _substituted(module, structure, {**shells, **beside, name: whole}, derive_seed("weights", seed, name)):
                for member in dict.fromkeys([*parents, *(write.module for write in writes)]):
                    initialise(member)
            if whole.isnan().any():
                raise InputError(f"{name} has no initial values: its module's initialiser does not write all of it")
            copy_from_whole(whole, span, out)

    return fill


def uniform_values(seed: int, name: str, shape: Shape, bound: float) -> Callable[[Span, Tensor], None]:
    """Fills any span of a tensor that is uniform between -bound and bound."""
    whole = Box.whole(shape)
    return functools.partial(
        _replay, [_Write(nn.Module(), "uniform_", 0, whole.numel, (-bound, bound))], (seed, name), whole
    )


@contextmanager
def _substituted(
    module: nn.Module, structure: Mapping[nn.Module, Mapping[str, Any]], values: dict[str, Tensor], seed: int
) -> Iterator[None]:
    """Temporarily replace the parameters by `values`. The buffers and the caller's random state are preserved."""
    originals = [(member, own_parameters(member), dict(own_buffers(member))) for member in structure]
    for member, parameters in structure.items():
        swap_parameters(member, dict(parameters))
    standing = {p: nn.Parameter(values[name], requires_grad=False) for name, p in module.named_parameters()}
    for member, _, buffers in originals:
        for key, p in structure[member].items():
            if p is not None:  # a tied parameter is initialised by its first module only
                spare = nn.Parameter(torch.empty(p.shape, device="meta"), requires_grad=False)
                own_parameters(member)[key] = standing.pop(p, spare)
        own_buffers(member).update({key: b.to("meta") for key, b in buffers.items() if b is not None})
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        for member, parameters, buffers in originals:
            swap_parameters(member, parameters)
            own_buffers(member).update(buffers)


def _replay(writes: list[_Write], key: tuple[int, str], whole: Box, span: Span, out: Tensor) -> None:
    chunks = {
        chunk
        for view, _ in overlaps(Span.of(whole), span)
        for chunk in range(view.offset // _CHUNK, (view.offset + view.extent - 1) // _CHUNK + 1)
    }
    for chunk in sorted(chunks):
        part = Span.of(whole).part(chunk * _CHUNK, _CHUNK)
        # Keeps the bits: each chunk has its own generator, so its values do not depend on where pieces are cut.
        generator = np.random.default_rng(derive_seed("weights", *key, chunk))
        values = np.empty(len(part), dtype=np.float32)
        for write in writes:
            region = values[max(write.start - part.start, 0) : max(write.stop - part.start, 0)]
            if write.op == "normal_":
                mean, deviation = write.arguments
                region[:] = generator.standard_normal(len(region), dtype=np.float32) * deviation + mean
            elif write.op == "uniform_":
                low, high = write.arguments
                region[:] = generator.random(len(region), dtype=np.float32) * (high - low) + low
            else:
                region[:] = write.arguments[0] if write.arguments else 0.0
        copy_overlap(part, torch.from_numpy(values), span, out)
