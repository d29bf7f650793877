"""Which modules and parameters of a model tensor parallelism splits."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from ductile.errors import InputError
from ductile.layout.slices import Slicing
from ductile.nn.experts import routing_of
from ductile.nn.projection import Projection, linear_projection, projections_of
from ductile.parallel.tensor.tables import split_tables, token_tables

# These are the styles in transformers' tensor-parallel plans.
GATHERED = "colwise_gather_output"
COLUMNS, ROWS = ("colwise", GATHERED), ("rowwise", "rowwise_split_input")
ON_SLICES, ROTARY_KEY = "replicated_with_grad_allreduce", "mla_kv_a_proj"
_LEFT_WHOLE = ("replicate", "embedding_rowwise", "embedding_colwise")
# Some models' own plans omit a module that works on slices, or split an input that a module needs whole.
_ALWAYS_ON_SLICES = ("act_fn", "q_norm", "k_norm", "q_layernorm", "k_layernorm", "query_layernorm", "key_layernorm")
_NEEDS_THE_WHOLE = ("activation_sparsity", "dt_proj")


@dataclass(frozen=True, eq=False)
class TensorSplit:
    """How tensor parallelism divides a model. Along a sliced dim, a rank has ceil(length / degree) indices or fewer."""

    styles: dict[nn.Module, str] = field(default_factory=dict)
    dims: dict[Tensor, int] = field(default_factory=dict)  # for each sliced parameter, the dim along which it is sliced
    partial: set[Tensor] = field(default_factory=set)  # unsliced parameters whose gradient is a sum over the ranks
    tables: set[Tensor] = field(default_factory=set)  # the sliced parameters that have a row for each token
    head: nn.Module | None = None  # the head, if each rank computes only its slice of the logits
    fused: dict[Any, tuple[int, ...]] = field(default_factory=dict)  # the parts of a fused layer and of its parameters
    # Modules that return their whole output, of which a rank keeps a slice that other ranks may keep too.
    selections: dict[nn.Module, Slicing] = field(default_factory=dict)
    shared_tails: dict[nn.Module, int] = field(default_factory=dict)  # how many last outputs every slice uses
    settings: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)  # such as a rank's number of heads

    def slicing_of(self, parameter: Tensor) -> Slicing:
        dim = self.dims[parameter]
        return Slicing(dim, self.fused.get(parameter, (parameter.shape[dim],)))

    def add_linear(self, module: nn.Module, style: str, parts: tuple[int, ...] = ()) -> None:
        """Split a linear layer, with its adapters. Quantised data stays whole."""
        projection, dim = projection_of(module), 0 if style in COLUMNS else 1
        names = {"weight": dim ^ projection.transposed} | ({"bias": 0} if dim == 0 else {})
        for a, b in map(projection.names_of, projection.adapters):
            names[(b, a)[dim]] = dim
            self.partial.add(module.get_parameter((a, b)[dim]))
        sliced = {p: names[name] for name, p in module.named_parameters() if name in names}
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
    """Apply `plan`, or by default the model's own plan inside its units. A degree that does not fit is refused."""
    if degree == 1:
        return TensorSplit()
    styles = _styles(root, units, plan)
    if degree not in (degrees := _degrees(root, styles)):
        raise InputError(
            f"the tensor degree (layout.tensor) is {degree}, and must divide the model's heads, its key-value heads "
            f"and the widths that are split: {', '.join(map(str, degrees))}"
        )
    split, inside = TensorSplit(), {module for unit in units for module in unit.modules()}
    tables = [] if plan else token_tables(root, inside)
    for module, style in styles.items():
        if style in COLUMNS + ROWS:
            split.add_linear(module, style)
            continue
        split.styles[module] = style
        if style == ON_SLICES:
            split.partial.update(module.parameters())
        else:
            split.shared_tails[module] = _setting(root, "qk_rope_head_dim")
    for table in (tables := split_tables(root, tables, inside, degree)):
        split.add_table(table)
    return replace(split, head=next((table for table in tables if table in split.styles), None))


def valid_degrees(root: Any, units: Sequence[nn.Module]) -> list[int]:
    """The tensor degrees that the model's own plan allows."""
    try:
        return _degrees(root, _styles(root, units, None))
    except InputError:
        return [1]


def _setting(root: Any, key: str) -> int:
    """A number in a transformers model's config. It is 0 if there is none, or if it differs by layer."""
    with suppress(Exception):
        return int(getattr(root.config.get_text_config(), key))
    return 0


def _styles(root: Any, units: Sequence[nn.Module], plan: Mapping[str, str] | None) -> dict[nn.Module, str]:
    modules = dict(root.named_modules())
    inside = {module for unit in units for module in unit.modules()}
    styles = {}
    for pattern, style in (plan or getattr(root, "tp_plan", None) or {}).items():
        names = [name for name in fnmatch.filter(modules, pattern) if name.count(".") == pattern.count(".")]
        if plan and not names:
            raise InputError(f"the tensor plan's {pattern} matches no module")
        for name, module in ((name, modules[name]) for name in names):
            if style in _LEFT_WHOLE or routing_of(module) or not (plan or module in inside):
                continue
            linear = isinstance(module, nn.Linear) and (type(module) is nn.Linear or projections_of(module))
            if style not in (ON_SLICES, ROTARY_KEY) and not (linear and style in (*COLUMNS, *ROWS)):
                raise InputError(
                    f"the tensor degree must be 1: the plan splits {name} as {style}, which is not supported"
                )
            styles[module] = style
    for name, block in () if plan else modules.items():
        if "colwise" in map(styles.get, block.children()):
            for mark in (mark for mark in _NEEDS_THE_WHOLE if getattr(block, mark, None)):
                raise InputError(f"the tensor degree must be 1: the {mark} of {name} needs what the plan splits")
            styles |= {child: ON_SLICES for key, child in block.named_children() if key in _ALWAYS_ON_SLICES}
    if not any(style in COLUMNS + ROWS for style in styles.values()):
        raise InputError("the tensor degree must be 1: the model has no tensor-parallel plan that splits its layers")
    return styles


def _degrees(root: Any, styles: Mapping[nn.Module, str]) -> list[int]:
    sizes = []
    for name, module in root.named_modules():
        if (style := styles.get(module)) in COLUMNS + ROWS:
            sizes.append(module.out_features if style in COLUMNS else module.in_features)
        if style == "colwise" and ("attn" in name or "attention" in name):
            sizes += [_setting(root, key) for key in ("num_attention_heads", "num_key_value_heads")]
        parent, _, attribute = name.rpartition(".")
        head = getattr(root.get_submodule(parent), "head_dim", None)
        if style == "colwise" and attribute in ("q_proj", "k_proj", "v_proj") and head:
            sizes.append(module.out_features // head)
    common = math.gcd(*sizes)
    return [degree for degree in range(1, common + 1) if common % degree == 0]


def projection_of(linear: nn.Module) -> Projection:
    projection = linear_projection(linear)
    assert projection
    return projection
