"""Choosing each parameter's role: whether AdamW or Muon updates it, and whether it has weight decay."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ductile.errors import InputError, nearest, some
from ductile.layout.piece import Piece
from ductile.models.muon_roles import muon_roles
from ductile.recipe.keys import OptimizerSettings
from ductile.state.options import Role
from ductile.state.placement import Placement


def choose_roles(module: Any, settings: OptimizerSettings, saved: Mapping[str, Role] | None = None) -> dict[str, Role]:
    """Return each parameter's role. A resumed run keeps its `saved` optimizers, even if the defaults have changed."""
    parameters = dict(module.named_parameters())
    if saved is not None:
        roles = {name: replace(role, decay=True) for name, role in saved.items()}
    else:
        matrices = muon_roles(module) if settings.name == "muon" else {}
        roles = {name: matrices.get(name, Role()) for name, p in parameters.items() if p.is_floating_point()}
        for pattern, kind in settings.roles.items():
            for name in (n for n in matching(module, pattern, "optimizer.roles") if parameters[n].requires_grad):
                roles[name] = matrices.get(name, Role("muon")) if kind == "muon" else Role()
                roles[name].check(
                    Placement(name, Piece(parameters[name].shape), trainable=parameters[name].requires_grad)
                )
        if settings.name == "muon" and not any(role.kind == "muon" for role in roles.values()):
            raise InputError("optimizer.name is muon, and no parameter has that role. Name some in optimizer.roles")
    for pattern in settings.no_decay:
        names = matching(module, pattern, "optimizer.no_decay")
        roles.update({name: replace(roles[name], decay=False) for name in names if name in roles})
    return roles


def freeze(module: Any, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        for name in matching(module, pattern, "freeze"):
            module.get_parameter(name).requires_grad_(False)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("`freeze` leaves no parameter to train")


def matching(module: Any, pattern: str, key: str) -> list[str]:
    """Return the parameters that a shell-style pattern matches. A tied parameter matches by any of its names."""
    first = {parameter: name for name, parameter in module.named_parameters()}
    names = {name: first[parameter] for name, parameter in module.named_parameters(remove_duplicate=False)}
    if found := fnmatch.filter(names, pattern):
        return list(dict.fromkeys(names[name] for name in found))
    patterns = _as_patterns(list(names))
    raise InputError(
        f"{key}: {pattern} matches no parameter.{nearest(pattern, patterns) or ' There are ' + some(patterns, 20)}"
    )


def describe_roles(module: Any, roles: Mapping[str, Role]) -> list[str]:
    """Return one line for Muon and one for AdamW, listing the parameters that each updates."""
    by_kind = defaultdict(dict)  # type: ignore[var-annotated]
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            by_kind[roles[name].kind][name] = parameter.numel()
    return [
        f"{label}: {sum(by_kind[kind].values()):,} values in {', '.join(_as_patterns(list(by_kind[kind])))}"
        for kind, label in (("muon", "Muon"), ("adamw", "AdamW"))
        if by_kind[kind]
    ]


def _as_patterns(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names))
