"""Dispatch between an operation's plain form and a kernel, by the device of its tensors."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

trusted: dict[str, set[str]] = {}
"""For each GPU device type, the names of the operations whose kernels have passed their trials."""


class Operation(Generic[P, R]):
    """A decorator that turns a plain PyTorch function into an operation that a kernel can replace.

    The first argument decides the device. It is a tensor, has a `device`, or is a sequence that starts with one.

    A kernel is the function of the same name and arguments in the back end's module of the same name. It returns
    `NotImplemented` for arguments that it does not support, and that decision must not depend on the layout.
    """

    def __init__(self, plain: Callable[P, R]) -> None:
        self.plain, self.name = plain, plain.__name__
        functools.update_wrapper(self, plain)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result = self.kernel(*args, **kwargs)
        return self.plain(*args, **kwargs) if result is NotImplemented else result

    def kernel(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run only the kernel, and return `NotImplemented` if there is none, for a caller with its own fallback."""
        kind = _device_type(args[0])
        usable = kind == "cpu" or self.name in trusted.get(kind, ())
        return self.on(kind)(*args, **kwargs) if usable else NotImplemented

    def on(self, device_type: str) -> Callable[P, R]:
        """The kernel for that device type, whether or not it has passed its trial."""
        return _find("cpu" if device_type == "cpu" else "gpu", self.plain.__module__, self.name)


def _device_type(first: Any) -> str:
    while isinstance(first, list | tuple):
        if not first:
            return ""
        first = first[0]
    return first.device.type


def _path(back_end: str, module: str) -> str:
    package, _, family = module.rpartition(".")
    return f"{package}.{back_end}.{family}"


@functools.cache
def _find(back_end: str, module: str, name: str) -> Callable[..., Any]:
    path = _path(back_end, module)
    return getattr(importlib.util.find_spec(path) and importlib.import_module(path), name, _not_implemented)


def _not_implemented(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented
