"""Finding the tables with a row for each token, which tensor parallelism splits over the vocabulary."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ductile.internals import own_parameters
from ductile.layout.slices import reaches_every_rank
from ductile.nn.projection import linear_projection


def token_tables(root: Any, inside: Collection[nn.Module]) -> list[nn.Module]:
    """A transformers model's embedding and head. Gemma 3n and 4 have a second embedding, for their layers."""
    found = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            found.append(getattr(root, getter)())
    kinds = {type(table) for table in found if isinstance(table, nn.Embedding)} - {nn.Embedding}
    return [module for module in root.modules() if (module in found or type(module) in kinds) and module not in inside]


def split_tables(
    root: nn.Module, tables: Iterable[nn.Module], inside: Collection[nn.Module], degree: int
) -> list[nn.Module]:
    """Those of the tables that can be split, with the modules that are tied to them. The others stay whole."""
    holders: dict[Tensor, list[nn.Module]] = defaultdict(list)
    for module in root.modules():
        for parameter in module.parameters(recurse=False):
            holders[parameter].append(module)
    chosen = []
    for table in tables:
        tied = holders.get(own_parameters(table).get("weight"), [table])  # type: ignore[arg-type]
        if all(module not in inside and reaches_every_rank(_rows(module), degree) for module in tied):
            chosen += tied
    return [*dict.fromkeys(chosen)]


def runs_its_own_forward(module: nn.Module) -> bool:
    """False if the user has replaced the module's forward, which splitting it would undo. A kernel changes nothing."""
    if "forward" not in vars(module):
        return True
    forward, own = inspect.unwrap(module.forward), type(module).forward
    if isinstance(forward, functools.partial):
        return str(getattr(forward.func, "__module__", "")).startswith("ductile.")
    return getattr(forward, "__code__", None) in (own.__code__, inspect.unwrap(own).__code__)


def _rows(module: nn.Module) -> int:
    """The size of a table's vocabulary, or 0 if each use of the module would need its whole weight."""
    if isinstance(module, nn.Embedding):
        return 0 if module.max_norm or module.scale_grad_by_freq else len(module.weight)
    projection = linear_projection(module)
    return projection.outputs if projection and not projection.transposed and runs_its_own_forward(module) else 0
