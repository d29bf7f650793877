"""Lazy logits, which let the output head be fused with the loss.

A model's forward often scales or caps its logits after the head. To keep that maths and still skip the full logits, the
head returns a placeholder that records the elementwise operations on it. Any other operation computes the real logits
and carries on with them, so a model that does not fit simply runs its own forward.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ductile.internals import as_plain_tensors, tree_map_only
from ductile.nn.loss import Offsets

_ELEMENTWISE = {"mul", "div", "add", "sub", "tanh", "float", "to", "contiguous"} | {
    f"__{name}__" for name in ("mul", "rmul", "truediv", "add", "radd", "sub")
}
_METADATA = [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")] + [Tensor.size, Tensor.dim]


@dataclass(frozen=True, eq=False)
class Head:
    """The head's input and weights, and the operations that followed it."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    operations: tuple[Callable[[Tensor], Tensor], ...] = ()
    offsets: Offsets | None = None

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
        logits = sample.expand(*head.hidden.shape[:-1], len(head.weight)).as_subclass(DeferredLogits)
        logits.head, logits.value = head, None
        return logits

    def computed(self) -> Tensor:
        if self.value is None:  # kept, since the model may go on to change it in place
            raw, offsets = F.linear(self.head.hidden, self.head.weight, self.head.bias), self.head.offsets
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
    """Inside this context, a plain linear head returns `DeferredLogits`."""
    if type(head) is not nn.Linear or "forward" in vars(head):
        yield
        return
    head.forward = lambda hidden: DeferredLogits.of(Head(hidden, head.weight, head.bias))  # type: ignore
    try:
        yield
    finally:
        del head.forward
