"""What is trained in full beside the adapters: whole modules, and single tokens' rows."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from ductile.errors import InputError, nearest, some
from ductile.models.matrices import short_names

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def select_modules(root: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Return the names of the modules that end in one of the patterns, which may have wildcards."""
    paths = [path for path, module in root.named_modules() if path and any(True for _ in module.parameters())]
    chosen = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (found := [path for path in paths if fnmatch.fnmatchcase(f".{path}", f"*.{pattern}")]):
            known = short_names(paths)
            hint = nearest(pattern, [*known, *(name.rpartition(".")[2] for name in known)])
            raise InputError(f"lora.train: {pattern} matches no module with weights.{hint} There are {some(known, 30)}")
        chosen += found
    return chosen


def outermost(root: nn.Module, paths: Iterable[str]) -> tuple[str, ...]:
    """Return the modules as PEFT can wrap them: none inside another, and a list as its members."""
    chosen = set(paths)

    def visit(module: nn.Module, path: str, inside: bool) -> Iterator[str]:
        inside = inside or path in chosen
        if inside and not isinstance(module, _CONTAINERS):
            yield from [path] if any(True for _ in module.parameters()) else []
        else:
            for name, child in module.named_children():
                yield from visit(child, f"{path}.{name}".lstrip("."), inside)

    return tuple(visit(root, "", False))


def first_names(root: nn.Module) -> dict[str, str]:
    """Map each name of a parameter to its first one, under which a tied parameter is stored."""
    first = {parameter: name for name, parameter in root.named_parameters()}
    return {name: first[parameter] for name, parameter in root.named_parameters(remove_duplicate=False)}
