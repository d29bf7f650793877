"""A sliced weight as the model's own code sees it: whole.

Some models read a layer's weight instead of calling the layer, and an embedding's own forward may scale or normalise
what it looks up. Such code gets a stand-in of the whole shape. Looking up rows in it needs only the slices, and any
other use all-gathers the weight, so the result is right whatever the model does.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ductile.internals import as_plain_tensors, own_parameters, tree_map_only
from ductile.layout.piece import Shape
from ductile.nn.collectives import TensorRanks
from ductile.nn.vocabulary import SplitVocabulary
from ductile.parallel.unit import Placeholder

_STAND_INS = "_ductile_whole_weights"
_OF_THE_SHAPE = [Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__]  # type: ignore[attr-defined]
_OF_THE_SLICE = [
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "is_cpu", "is_cuda", "is_meta", "requires_grad")),
    Tensor.is_floating_point,
]


def show_whole(module: nn.Module, sliced: Mapping[str, tuple[Shape, int]], ranks: TensorRanks) -> None:
    """Make these attributes of the module whole while it runs. `sliced` has each one's shape and sliced dim."""
    stand_ins = vars(module)[_STAND_INS] = {}
    for name, (shape, dim) in sliced.items():
        whole = stand_ins[name] = torch.empty(shape, device="meta").as_subclass(_WholeWeight)
        whole.holder, whole.attribute, whole.sliced_dim, whole.ranks = module, name, dim, ranks
    kind: type = type(module)
    module.__class__ = _showing_whole(kind)


class _ShowsWhole(nn.Module):
    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return value if isinstance(value, Placeholder) else vars(self)[_STAND_INS].get(name, value)


@functools.cache
def _showing_whole(kind: type) -> type[nn.Module]:
    return type(kind.__name__, (_ShowsWhole, kind), {})


class _WholeWeight(Tensor):
    holder: nn.Module
    attribute: str
    sliced_dim: int
    ranks: TensorRanks

    def _slice(self) -> Tensor:
        return own_parameters(self.holder)[self.attribute]

    def _gathered(self) -> Tensor:
        return self.ranks.join(self._slice(), self.sliced_dim, self.shape[self.sliced_dim])

    def _look_up(self, tokens: Tensor, padding: int | None = None) -> Tensor:
        return SplitVocabulary(self.ranks, len(self)).look_up(self._slice(), tokens, padding)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OF_THE_SHAPE:
            with as_plain_tensors():
                return func(*args, **kwargs)
        if func in _OF_THE_SLICE:
            return func(args[0]._slice())
        if (rows := cls._rows(func, args, kwargs)) is not None:
            return rows
        args, kwargs = tree_map_only(cls, cls._gathered, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def _rows(cls, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The result of an operation that only looks up rows of a table. None for any other."""
        table = next((arg for arg in args[:2] if isinstance(arg, cls)), None)
        if table is None or table.sliced_dim or table.ndim != 2:
            return None
        if func is F.embedding and len(args) == 2 and not (kwargs.get("max_norm") or kwargs.get("scale_grad_by_freq")):
            padding = kwargs.get("padding_idx")
            return table._look_up(args[0], None if padding is None else padding % len(table))
        if func is Tensor.index_select and len(args) == 3 and args[1] == 0:
            return table._look_up(args[2])
        if func is Tensor.__getitem__:  # Multimodal models read the padding token's row.
            row, *rest = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
            if type(row) is int and 0 <= row < len(table):
                return table._look_up(torch.full((1,), row, device=table.device))[(0, *rest)]
        return None
