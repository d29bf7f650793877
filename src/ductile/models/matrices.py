"""Finding the weight matrices of a model that can be quantised or given adapters, and selecting some by name."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ductile.errors import InputError, nearest, some
from ductile.models.muon_roles import hidden_matrices
from ductile.nn.experts import Experts, routing_of
from ductile.nn.projection import Projection, linear_projection, projections_of

GROUPS = ("attention", "mlp", "experts", "all")


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear layer's weight, named after the layer, or the stacked weights of experts, named after the parameter."""

    path: str  # the module's name in the model
    module: nn.Module
    projection: Projection
    group: str | None  # None for routers, the head and whatever else is outside the layers
    tied: bool

    @property
    def name(self) -> str:
        return self.full(self.projection.weight) if self.projection.experts else self.path

    def full(self, parameter: str) -> str:
        return f"{self.path}.{parameter}".lstrip(".")


def find_matrices(root: nn.Module) -> dict[str, Matrix]:
    """The model's matrices by name. The model must not have been adapted yet."""
    hidden = hidden_matrices(root)
    holders = Counter(p for module in root.modules() for p in module.parameters(recurse=False))
    attending = {
        inner
        for path, module in root.named_modules()
        if re.search("Attention|Attn|DeltaNet", type(module).__name__) or path.endswith((".attention", ".attn"))
        if not _has_feed_forward(module)
        for inner in module.modules()
    }
    found = {}
    for path, module in root.named_modules():
        for projection in _projections(module):
            weight = module.get_parameter(projection.weight)
            group = None if weight not in hidden else "attention" if module in attending else "mlp"
            if projection.experts or (group and re.search(r"\.experts\.\d+\.", path)):
                group = "experts"
            matrix = Matrix(path, module, projection, group, holders[weight] > 1)
            found[matrix.name] = matrix
    return found


def unreachable_experts(root: nn.Module) -> list[str]:
    """The names of expert weights that the model's own forward applies, which cannot be quantised or adapted."""
    return [
        f"{path}.{name}"
        for path, module in root.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and "Expert" in type(module).__name__ and not routing_of(module)
    ]


def _has_feed_forward(module: nn.Module) -> bool:
    """Tells an attention module from a whole layer, which hybrid models also name after its attention."""
    return any(name in ("mlp", "feed_forward", "ffn") for name, _ in module.named_children())


def _projections(module: Any) -> Iterator[Projection]:
    if any(p.packing or p.adapters for p in projections_of(module).values()):
        raise InputError("the model already has adapters or packed weights. Give them all in one call")
    if linear := linear_projection(module):
        yield linear
    elif isinstance(module, Experts):
        for name in module.matrices:
            stack = getattr(module, name, None)
            if not isinstance(stack, nn.Parameter) or stack.ndim != 3:
                raise InputError(f"{type(module).__name__}.matrices lists {name}, which is no [experts, out, in] stack")
            yield Projection(name, stack.shape[1], stack.shape[2], stack.dtype, (stack.shape[0],))
    elif routing_of(module):
        yield from projections_of(module).values()


def select(matrices: Mapping[str, Matrix], target: str, key: str) -> list[tuple[Matrix, int | None]]:
    """The matrices that `target` matches, each with the half of a fused gate and up that is meant, or None for all.

    `target` is a group or the suffix of a name, and may have wildcards. `key` names the setting in an error.
    """
    named: dict[str, tuple[Matrix, int | None]] = {name: (matrix, None) for name, matrix in matrices.items()}
    groups = {group: [m for m in matrices.values() if m.group and group in (m.group, "all")] for group in GROUPS}
    if found := groups.get(target):
        return [(matrix, None) for matrix in found]
    for matrix in matrices.values():
        named |= {matrix.full(name): (matrix, half) for half, name in enumerate(matrix.projection.halves)}
    if names := [
        name for name in named if fnmatch.fnmatchcase(name, target) or fnmatch.fnmatchcase(name, f"*.{target}")
    ]:
        return [named[name] for name in names]
    known = [*(group for group in GROUPS if groups[group]), *short_names(named)]
    hint = "" if target in GROUPS else nearest(target, [*known, *(name.rpartition(".")[2] for name in known)])
    raise InputError(
        f"{key}: {target} matches nothing in this model.{hint} There are {some(known, 30) or 'no matrices'}"
    )


def short_names(names: Iterable[str]) -> list[str]:
    """The distinct names that are left once the layer's prefix and the expert's number are removed."""
    return list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", re.sub(r"^.*?\.\d+\.", "", name)) for name in names))
