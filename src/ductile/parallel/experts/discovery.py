"""Finding a module's expert layers."""

from collections.abc import Sequence

from torch import nn

from ductile.errors import InputError
from ductile.nn.experts import Routing, routing_of


def find_experts(members: Sequence[nn.Module]) -> dict[int, Routing]:
    """Each layer's experts, by layer number. `members` is the root module followed by its units."""
    root, *units = members
    found = {}
    for layer, unit in enumerate(units):
        routings = [routing for module in unit.modules() if (routing := routing_of(module))]
        if len(routings) > 1:
            raise InputError(
                f"layer {layer} has {len(routings)} modules of experts. Make each part of a unit of its own"
            )
        if routings:
            found[layer] = routings[0]
    for name, module in root.named_modules():
        if (routing := routing_of(module)) and routing not in found.values():
            raise InputError(f"the experts {name or 'at the root'} must be inside one of the units")
    return found


def count_experts(routing: Routing) -> int:
    counts = {name: p.shape[0] if p.ndim else 0 for name, p in routing.module.named_parameters()}
    if len(set(counts.values())) != 1:
        raise InputError(f"the first dim of every parameter of experts must count them, and they have {counts}")
    return next(iter(counts.values()))
