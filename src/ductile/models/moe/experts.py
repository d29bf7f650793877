"""Running the fused experts of transformers models through our routing, by transformers' experts interface."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ductile.internals import gate_of, own_buffers
from ductile.kernels.experts import Gate
from ductile.nn.experts import Routing
from ductile.nn.projection import Projection
from ductile.nn.seeds import derive_seed
from ductile.parallel.unit import default_units

SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")  # transformers' names for a router's selection bias
HASH_TABLE = "tid2eid"  # its name for a hash router's table of the experts of each token id
_IMPLEMENTATION = "ductile"


def is_fused_experts(module: nn.Module) -> bool:
    """transformers gives these two layout attributes to every module that uses its experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "is_concatenated")


def route_experts(model: Any) -> None:
    """Prepare the model's experts for expert parallelism. Its routers and shared experts are not changed.

    Each layer must have at most one module of experts, with only the standard two projections. Otherwise the model is
    left as it is, and its own forward runs.
    """
    found = [module for module in model.modules() if is_fused_experts(module)]
    by_layer = [[module for module in layer.modules() if is_fused_experts(module)] for layer in default_units(model)]
    if found and found == [modules[0] for modules in by_layer if modules] and all(map(_is_plain, found)):
        ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)
        for module in found:
            vars(module)["projections"] = {name: _projection(module, name) for name in _projection_names(module)}
            vars(module)["routing"] = Routing(module, functools.partial(_expert, module))
        for owner in model.modules():  # in 16 bits, an update of the bias would be lost to rounding
            own_buffers(owner).update(
                {n: b.float() for n, b in own_buffers(owner).items() if n in SELECTION_BIASES and b is not None}
            )
        model.set_experts_implementation(_IMPLEMENTATION)


def activation_of(module: Any) -> Callable[[Tensor], Tensor]:
    """The function that fused experts apply between their two projections."""
    return gate_of(module) if module.has_gate else module.act_fn


def likely_gates(module: Any) -> Iterator[Gate]:
    """The gates that the module's settings suggest. Only running a sample can show which one, if any, it computes."""
    halves: Any = ("apart" if module.is_concatenated else "interleaved") if module.has_gate else None
    yield from (Gate(activation, halves) for activation in ("silu", "gelu_tanh", "relu_squared"))
    numbers = {name: float(value) for name, value in vars(module).items() if type(value) in (int, float)}
    for limit in (value for name, value in numbers.items() if name.endswith("limit") and halves):
        yield from (Gate("silu", halves, limit=limit, limit_after=after) for after in (False, True))
        for alpha in (value for name, value in numbers.items() if name.endswith("alpha")):
            yield Gate("silu", halves, alpha, limit, offset=1.0)


def fill_hash_tables(model: nn.Module, seed: int) -> None:
    """Fill the tables of hash routers at random. transformers leaves them zero, which sends every token to expert 0.

    With E experts, each block of E consecutive token ids uses all experts equally, in a random order. Neighbouring
    ids are about equally frequent, so the load is even too. No token has an expert twice.
    """
    for name, router in model.named_modules():
        if (table := own_buffers(router).get(HASH_TABLE)) is not None:
            (tokens, choices), experts = table.shape, len(router.get_parameter("weight"))
            generator = np.random.default_rng(derive_seed("hash table", seed, name))
            orders = generator.permuted(np.tile(np.arange(experts), (-(-tokens // experts), 1)), axis=1)
            rows = np.stack([np.roll(orders, shift, axis=1) for shift in range(choices)], axis=-1)
            table.copy_(torch.from_numpy(rows.reshape(-1, choices)[:tokens]))


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return module.routing(hidden_states, top_k_index, top_k_weights)


def _projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _projection(module: Any, name: str) -> Projection:
    stack, halves = module.get_parameter(name), ("gate_proj", "up_proj") if name == "gate_up_proj" else ()
    outputs, inputs = stack.shape[:0:-1] if module.is_transposed else stack.shape[1:]
    layout = module.is_transposed, f"{name}_bias", halves, not module.is_concatenated
    return Projection(name, outputs, inputs, stack.dtype, (len(stack),), *layout)


def _is_plain(module: Any) -> bool:
    expected = {name + suffix for name in _projection_names(module) for suffix in ("", "_bias")[: 1 + module.has_bias]}
    return expected == dict(module.named_parameters()).keys() and not getattr(module, "has_post_expert_norm", False)


def _expert(module: Any, weights: Mapping[str, Tensor], rows: Tensor) -> Tensor:
    up, down = module.projections.values()
    activate = activation_of(module)
    return down(weights, activate(up(weights, rows, module.training, once=True)), module.training, once=True)
