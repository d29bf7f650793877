"""Finding the hidden weight matrices of a transformers model, which suit Muon, from the types of its modules."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ductile.internals import own_parameters
from ductile.models.moe.experts import is_fused_experts
from ductile.nn.experts import Experts, routing_of
from ductile.nn.projection import adapters_of
from ductile.parallel.unit import default_units
from ductile.state.options import Role

_FUSED_GATE_AND_UP = ("gate_up_proj", "input_linear")  # transformers' names for a fused gate and up projection


def muon_roles(model: Any) -> dict[str, Role]:
    """Muon roles for linear layers, experts and adapters. Embeddings, the head, routers and vectors keep AdamW."""
    found = hidden_matrices(model)
    for name, _ in adapters_of(model):
        found[model.get_parameter(name)] = Role("muon", stack=model.get_parameter(name).ndim == 3)
    return {name: found[p] for name, p in model.named_parameters() if p in found and p.requires_grad}


def hidden_matrices(model: Any) -> dict[Tensor, Role]:
    found = {parameter: role for layer in default_units(model) for parameter, role in _matrices(layer, "", set())}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for module in model.modules():
        if isinstance(module, nn.Embedding) or module is head:
            found = {p: role for p, role in found.items() if p is not getattr(module, "weight", None)}
    return found


def _matrices(module: Any, attribute: str, expert_counts: set[int]) -> Iterator[tuple[Tensor, Role]]:
    if isinstance(module, nn.Linear | Conv1D):
        transposed, weight = isinstance(module, Conv1D), own_parameters(module).get("weight")
        # Leave out routers, which have an output for each expert, and scalar gates, which have one output.
        if weight is not None and weight.ndim == 2 and weight.shape[transposed] not in {1, *expert_counts}:
            yield (
                weight,
                Role(
                    "muon",
                    transposed=transposed,
                    parts=2 if attribute in _FUSED_GATE_AND_UP else getattr(module, "n_groups", 1),
                ),
            )
    elif is_fused_experts(module):
        stack = Role("muon", stack=True, transposed=module.is_transposed)
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 3:
                fused = name in _FUSED_GATE_AND_UP
                yield parameter, replace(stack, parts=2, interleaved=not module.is_concatenated) if fused else stack
    elif isinstance(module, Experts):
        yield from ((p, Role("muon", stack=True)) for name, p in module.named_parameters() if name in module.matrices)
    stacks = [child for child in module.children() if is_fused_experts(child) or routing_of(child)]
    counts = {len(p) for child in stacks for p in child.parameters(recurse=False)}
    for name, child in module.named_children():
        routing = "gate" in name.split("_")[-1:] or "router" in name
        yield from _matrices(child, name, expert_counts | counts if routing else expert_counts)
