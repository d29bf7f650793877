"""Choosing, while a module is sharded, the kernels that all ranks will run."""

import torch
from torch import nn

from ductile.kernels.trials import choices, nf4, projection, slices, state
from ductile.kernels.trials.proof import identify, prove
from ductile.nn.experts import routing_of
from ductile.nn.projection import projections_of
from ductile.parallel.experts.kernel_runner import expert_trials
from ductile.transport.device import describe, make_current, make_deterministic
from ductile.transport.group import Group

KERNEL_HOOK = "_ductile_kernel_hook"
"""A module's optional `hook(module, device, dtype, exact)`, which installs kernels and returns their trials."""
GRID = "_ductile_grid"
"""The attribute in which those hooks find the `Grid`, if several ranks share each microbatch."""


def facts_to_share(device: torch.device) -> dict[str, str]:
    """The facts on which all ranks must agree, so that a microbatch gives the same bits on any of them."""
    if device.type == "cpu":
        return {"whose CPU kernels to use (with CC=false, all use torch's)": identify(device, {})}
    facts = {f"{name}, which the bits depend on": value for name, value in describe(device).items()}
    return facts | {"the version of the GPU kernels": identify(device, {})}


def set_up_kernels(
    module: nn.Module, group: Group, compute_dtype: torch.dtype | None, exact: bool
) -> dict[str, str | None]:
    """Collective. Test the kernels that this module can use. Returns each one's reason for not being used, or None."""
    make_current(group.device)
    if exact:
        make_deterministic(group.device)
    dtype = compute_dtype or _usual_dtype(module)
    trials = slices.trials(dtype) + state.sum_trials(dtype)
    for member in [*module.modules()]:
        if hook := vars(member).pop(KERNEL_HOOK, None):
            trials += hook(member, group.device, dtype, exact)
        if routing := routing_of(member):
            trials += [*choices.trials(dtype), *expert_trials(routing, dtype)]
        if any(p.adapters for p in projections_of(member).values()):
            trials += projection.trials(dtype)
        if any(p.packing and p.packing.kind == "nf4" for p in projections_of(member).values()):
            trials += nf4.trials(dtype)
    return prove(trials, group)


def _usual_dtype(module: nn.Module) -> torch.dtype:
    """The dtype of the module's largest floating parameter. Some models keep a few small ones in fp32."""
    floating = [parameter for parameter in module.parameters() if parameter.is_floating_point()]
    return max(floating, key=torch.Tensor.numel).dtype if floating else torch.float32
