"""Lazy logits, which let the output head be fused with the loss.

A model's forward often scales or caps its logits after the head. To keep that maths and still skip the full logits, the
head returns a placeholder that records the elementwise operations on it. Any other operation computes the real logits
and carries on with them, so a model that does not fit simply runs its own forward.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ductile.internals import as_plain_tensors, own_parameters, tree_map_only
from ductile.nn.loss import Offsets
from ductile.nn.projection import projections_of
from ductile.nn.vocabulary import SplitVocabulary
from ductile.parallel.tensor.layers import GatheredColumns

_ELEMENTWISE = {"mul", "div", "add", "sub", "tanh", "float", "to", "contiguous"} | {
    f"__{name}__" for name in ("mul", "rmul", "truediv", "add", "radd", "sub")
}
_METADATA = [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")] + [Tensor.size, Tensor.dim]


@dataclass(frozen=True, eq=False)
class Head:
    """The head's input and weights, and the operations that followed it.

    With a `vocabulary`, the weights are this tensor rank's slice. A split head that is quantised or has an adapter has
    no `weight` here, and `hidden` is then its slice of the logits.
    """

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    operations: tuple[Callable[[Tensor], Tensor], ...] = ()
    offsets: Offsets | None = None
    vocabulary: SplitVocabulary | None = None

    @property
    def size(self) -> int:
        """The size of the whole vocabulary."""
        return self.vocabulary.size if self.vocabulary else len(cast(Tensor, self.weight))

    def outputs(self) -> Tensor:
        """The head's whole output, before the offsets and the operations."""
        split, out = self.vocabulary, self.hidden
        if self.weight is not None:
            out = F.linear(split.ranks.share(out) if split else out, self.weight, self.bias)
        return split.join(out) if split else out

    def transform(self, logits: Tensor) -> Tensor:
        for operation in self.operations:
            logits = operation(logits)
        return logits


class DeferredLogits(Tensor):
    head: Head
    value: Tensor | None

    @staticmethod
    def of(head: Head) -> "DeferredLogits":
        sample = head.transform(head.hidden.new_zeros(1))
        logits = sample.expand(*head.hidden.shape[:-1], head.size).as_subclass(DeferredLogits)
        logits.head, logits.value = head, None
        return logits

    def computed(self) -> Tensor:
        if self.value is None:  # kept, since the model may go on to change it in place
            raw, offsets = self.head.outputs(), self.head.offsets
            self.value = self.head.transform(raw.index_add(-1, offsets.tokens, offsets.values) if offsets else raw)
        return self.value

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with as_plain_tensors():
                return func(*args, **kwargs)
        constant = all(isinstance(a, int | float | torch.dtype) for a in (*args[1:], *kwargs.values()))
        if func.__name__ in _ELEMENTWISE and constant and isinstance(args[0], cls) and args[0].value is None:
            head, rest, keywords = args[0].head, args[1:], kwargs
            return cls.of(replace(head, operations=(*head.operations, lambda x: func(x, *rest, **keywords))))
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return func(*args, **kwargs)


@contextmanager
def deferring(head: nn.Module | None) -> Iterator[None]:
    """Inside this context, a plain linear head or a split one returns `DeferredLogits`."""
    own = None if head is None else vars(head).get("forward")
    if head is None or not (isinstance(own, GatheredColumns) or (own is None and type(head) is nn.Linear)):
        yield
        return
    vars(head)["forward"] = functools.partial(_defer, head, own)
    try:
        yield
    finally:
        del head.forward
        if own:
            vars(head)["forward"] = own


def _defer(head: nn.Module, split: GatheredColumns | None, hidden: Tensor) -> DeferredLogits:
    vocabulary, weights = SplitVocabulary(split.ranks, split.outputs) if split else None, own_parameters(head)
    if split and projections_of(head):
        return DeferredLogits.of(Head(split.own_outputs(hidden), None, None, vocabulary=vocabulary))
    return DeferredLogits.of(Head(hidden, weights["weight"], weights["bias"], vocabulary=vocabulary))
