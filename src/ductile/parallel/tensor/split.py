"""Which modules and parameters of a model tensor parallelism splits."""

import fnmatch
import math
import statistics
import weakref
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from ductile.errors import InputError
from ductile.layout.slices import Slicing, reaches_every_rank
from ductile.nn.experts import routing_of
from ductile.nn.projection import Projection, linear_projection
from ductile.parallel.tensor.pairs import find_pairs
from ductile.parallel.tensor.tables import runs_its_own_forward, split_tables, token_tables
from ductile.parallel.tensor.twin import Pairing

# These are the styles in transformers' tensor-parallel plans.
GATHERED = "colwise_gather_output"
COLUMNS, ROWS = ("colwise", GATHERED), ("rowwise", "rowwise_split_input")
ON_SLICES, _ROTARY_KEY, _TABLE = "replicated_with_grad_allreduce", "mla_kv_a_proj", "embedding_rowwise"
_LEFT_WHOLE = ("replicate", _TABLE, "embedding_colwise")

_pairings: weakref.WeakKeyDictionary[nn.Module, dict[object, Pairing]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class TensorSplit:
    """How tensor parallelism divides a model. Along a sliced dim, a rank has ceil(length / degree) indices or fewer."""

    styles: dict[nn.Module, str] = field(default_factory=dict)
    dims: dict[Tensor, int] = field(default_factory=dict)  # for each sliced parameter, the dim along which it is sliced
    partial: set[Tensor] = field(default_factory=set)  # unsliced parameters whose gradient is a sum over the ranks
    tables: set[Tensor] = field(default_factory=set)  # the sliced parameters that have a row for each token
    fused: dict[Any, tuple[int, ...]] = field(default_factory=dict)  # the parts of a fused layer and of its parameters
    # Modules that return their whole output, of which a rank keeps a slice that other ranks may keep too.
    selections: dict[nn.Module, Slicing] = field(default_factory=dict)
    shared_tails: dict[nn.Module, int] = field(default_factory=dict)  # how many last outputs every slice uses
    settings: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)  # such as a rank's number of heads

    def slicing_of(self, parameter: Tensor) -> Slicing:
        dim = self.dims[parameter]
        return Slicing(dim, self.fused.get(parameter, (parameter.shape[dim],)))

    def summary(self) -> str:
        """What is split, in a few words. The rounding depends on it."""
        counts = Counter(style for style in self.styles.values() if style in COLUMNS + ROWS)
        layers = ", ".join(f"{count} {style}" for style, count in sorted(counts.items()))
        return f"{layers} and the vocabulary" if self.tables else layers

    def add_linear(self, module: nn.Module, style: str, parts: tuple[int, ...] = ()) -> None:
        """Split a linear layer, with its adapters. Quantised data stays whole."""
        projection, dim = projection_of(module), 0 if style in COLUMNS else 1
        names = {"weight": dim ^ projection.transposed} | ({"bias": 0} if dim == 0 else {})
        for a, b in map(projection.names_of, projection.adapters):
            names[(b, a)[dim]] = dim
            self.partial.add(module.get_parameter((a, b)[dim]))
        sliced: dict[Tensor, int] = {p: names[name] for name, p in module.named_parameters() if name in names}
        self.styles[module] = style
        self.dims.update(sliced)
        if len(parts) > 1:
            self.fused.update(dict.fromkeys([module, *sliced], parts))

    def add_table(self, module: nn.Module) -> None:
        """Split an embedding or a head over the vocabulary."""
        if isinstance(module, nn.Embedding):
            self.dims[module.weight] = 0
        else:
            self.add_linear(module, GATHERED)
        self.tables.update(p for p in module.parameters(recurse=False) if p in self.dims)


def plan_split(
    root: Any, units: Sequence[nn.Module], degree: int, plan: Mapping[str, str] | None = None
) -> TensorSplit:
    """Apply `plan`, or else find out how to split a transformers model. A degree that does not fit is refused."""
    if degree == 1:
        return TensorSplit()
    split, inside = TensorSplit(), {module for unit in units for module in unit.modules()}
    if plan or not _is_transformers_model(root):
        tables = _follow(split, root, plan or getattr(root, "tp_plan", None) or {}, degree)
    else:
        _find(split, root, _linears(root, inside), degree)
        tables = token_tables(root, inside)
    if not any(style in COLUMNS + ROWS for style in split.styles.values()):
        raise InputError("the tensor degree must be 1: the model has no tensor-parallel plan that splits its layers")
    for table in split_tables(root, tables, inside, degree):
        split.add_table(table)
    return split


def projection_of(linear: nn.Module) -> Projection:
    projection = linear_projection(linear)
    assert projection
    return projection


def _find(split: TensorSplit, root: Any, linears: Mapping[str, Projection], degree: int) -> None:
    """Split the layers that form pairs. Any other wide layer gathers its outputs, which is right for any model."""
    if not linears:
        raise InputError("the tensor degree must be 1: the model's layers have no linear layer that can be split")
    heads = _setting(root, "num_attention_heads")
    width = _setting(root, "hidden_size") or statistics.mode(projection.inputs for projection in linears.values())
    _require_divides(degree, heads or width, "the model's attention heads" if heads else "the model's width")
    pairable = [path for path in linears if runs_its_own_forward(root.get_submodule(path.rpartition(".")[0]))]
    known = _pairings.setdefault(root, {})
    if (key := (degree, *pairable)) not in known:
        known[key] = find_pairs(root, pairable, degree, width // 8)
    pairing, module_at = known[key], root.get_submodule
    for path, projection in linears.items():
        if path in pairing.rows:
            split.add_linear(module_at(path), "rowwise")
        elif path in pairing.columns:
            split.add_linear(module_at(path), "colwise", pairing.columns[path].parts)
        elif 2 * min(projection.inputs, projection.outputs) >= width and reaches_every_rank(projection.outputs, degree):
            split.add_linear(module_at(path), GATHERED)
    split.dims.update((root.get_parameter(name), 0) for name in pairing.sliced)
    split.partial.update(map(root.get_parameter, pairing.partial))
    for holder in (module_at(name.rpartition(".")[0]) for name in pairing.partial | pairing.sliced):
        split.styles[holder] = ON_SLICES
    split.selections.update((module_at(path), slicing) for path, slicing in pairing.selections.items())
    split.shared_tails.update((module_at(path), tail) for path, tail in pairing.shared_tails.items())
    for path, settings in pairing.settings.items():
        module = module_at(path)
        config = {"config": replace(settings["config"], whole=module.config)} if "config" in settings else {}
        split.settings[module] = settings | config


def _linears(root: nn.Module, inside: Collection[nn.Module]) -> dict[str, Projection]:
    """The linear layers in the units that can be split. Experts go to their owners instead."""
    holders = Counter(p for module in root.modules() for p in module.parameters(recurse=False))
    experts = {member for module in root.modules() if routing_of(module) for member in module.modules()}
    return {
        path: projection
        for path, module in root.named_modules()
        if module in inside and module not in experts and (projection := linear_projection(module))
        if runs_its_own_forward(module) and all(holders[p] == 1 for p in module.parameters())
    }


def _follow(split: TensorSplit, root: nn.Module, plan: Mapping[str, str], degree: int) -> list[nn.Module]:
    """Apply a user's plan, and return the embeddings that it splits."""
    modules, styles = dict(root.named_modules()), dict[str, str]()
    for pattern, style in plan.items():
        names = [name for name in fnmatch.filter(modules, pattern) if name.count(".") == pattern.count(".")]
        if not names:
            raise InputError(f"the tensor plan's {pattern} matches no module")
        styles |= dict.fromkeys(names, style)  # Later patterns win.
    tables, sizes = list[nn.Module](), []
    for name, style in styles.items():
        module = modules[name]
        if style == _TABLE and isinstance(module, nn.Embedding):
            tables.append(module)
        elif style in _LEFT_WHOLE or routing_of(module):
            continue
        elif style == ON_SLICES:
            split.styles[module] = style
            split.partial.update(module.parameters())
        elif style == _ROTARY_KEY:
            split.shared_tails[module] = _setting(root, "qk_rope_head_dim")
        elif style in COLUMNS + ROWS and (projection := linear_projection(module)):
            split.add_linear(module, style)
            sizes += [projection.outputs if style in COLUMNS else projection.inputs]
            sizes += _head_counts(root, name, projection) if style == "colwise" else []
        else:
            raise InputError(f"the tensor degree must be 1: the plan splits {name} as {style}, which is not supported")
    _require_divides(degree, math.gcd(*sizes), "the model's heads, its key-value heads and the widths that are split")
    return tables


def _head_counts(root: nn.Module, name: str, projection: Projection) -> list[int]:
    """What else the degree must divide if this layer is part of an attention module."""
    parent, _, attribute = name.rpartition(".")
    head = getattr(root.get_submodule(parent), "head_dim", None)
    counts = [projection.outputs // head] if head and attribute in ("q_proj", "k_proj", "v_proj") else []
    if "attn" in name or "attention" in name:
        counts += [_setting(root, key) for key in ("num_attention_heads", "num_key_value_heads")]
    return counts


def _require_divides(degree: int, number: int, what: str) -> None:
    if number % degree:
        listed = ", ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
        raise InputError(f"the tensor degree (layout.tensor) is {degree}, and must divide {what}: {listed}")


def _is_transformers_model(root: Any) -> bool:
    return hasattr(getattr(root, "config", None), "get_text_config") and hasattr(root, "get_output_embeddings")


def _setting(root: Any, key: str) -> int:
    """A number in a transformers model's config. It is 0 if there is none, or if it differs by layer."""
    with suppress(Exception):
        return int(getattr(root.config.get_text_config(), key))
    return 0
