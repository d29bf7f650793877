"""Running a function on a snapshot of training state, while training continues."""

import copy
import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import MappingProxyType
from typing import Any, TypeVar

from torch import Tensor

from ductile.state.adapter_record import AdapterRecord
from ductile.state.optimizer_record import OptimizerRecord
from ductile.state.storage_record import StorageRecord
from ductile.state.window_record import WindowRecord

T = TypeVar("T")

# One thread, so that work which communicates runs in the same order on every rank.
_WORKER = ThreadPoolExecutor(max_workers=1, thread_name_prefix="ductile-background")


def background(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
    """Run `function` on another thread, on the values that its arguments have now.

    Tensors and records among the arguments, also inside lists, tuples, dicts and frozen dataclasses, are copied to
    host memory before this returns. A `ShardedModel`, `Window` or `Optimizer` is passed as its record. Any other object
    is passed as it is. Calls run one at a time, in order.
    """
    return _WORKER.submit(function, *_snapshot(args), **_snapshot(kwargs))


def _snapshot(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, WindowRecord | OptimizerRecord | StorageRecord | AdapterRecord):
        return value.to("cpu")
    if hasattr(type(value), "record"):
        return value.record("cpu")
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_snapshot, value))
    if isinstance(value, dict | MappingProxyType):
        return {key: _snapshot(item) for key, item in value.items()}
    if dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen:
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, _snapshot(getattr(value, field.name)))
        return twin
    return value
