"""Running a transformers model's layers through the kernels of its device.

No module is recognised by its name alone. Its own code is run on a sample, and a kernel replaces it only if the
kernel's plain PyTorch form gives identical values. For inputs that the kernel does not take, the model's own code runs.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ductile.internals import (
    own_buffers,
    own_children,
    own_parameters,
    rotary_of,
    set_gate,
    stock_gate,
    with_rotary,
)
from ductile.kernels.attention import with_fast_attention, without_fast_attention
from ductile.kernels.experts import Gate
from ductile.kernels.layers import rms_norm, rotate, swiglu
from ductile.kernels.linears import embedding, feed_forward
from ductile.kernels.trials import layers, loss
from ductile.kernels.trials.proof import has_cpu_kernels
from ductile.kernels.trials.trial import Trial
from ductile.models.isolation import shallow_copy
from ductile.models.layers.attention import use_our_attention
from ductile.models.layers.linears import is_our_linear, join_siblings, use_our_linear, was_hooked
from ductile.models.moe.experts import activation_of, is_fused_experts, likely_gates
from ductile.nn.experts import routing_of
from ductile.parallel.unit import default_units

_MATRICES = ("gate_proj", "up_proj", "down_proj")


def use_our_kernels(model: Any, device: torch.device, dtype: torch.dtype, exact: bool) -> list[Trial]:
    """Install the kernels, and return their trials. `shard` calls this once it knows the device and the dtype."""
    if device.type == "cpu":
        if dtype == torch.bfloat16:
            if has_cpu_kernels(device):
                _replace_layers(model, device)
            _watch_attention(model)
        return []
    attention = use_our_attention(model, device, dtype, exact)
    return [*attention, *layers.trials(dtype, _replace_layers(model, device)), *loss.trials(dtype)]


def _replace_layers(model: Any, device: torch.device) -> list[tuple[int, float | None]]:
    """Replace every module that a kernel fits. Returns the width and the weight offset of each replaced norm."""
    verdicts: dict[object, Any] = {}
    norms = []

    def cached(probe: Callable[[Any], Any], module: nn.Module) -> Any:
        settings = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str | tuple | None)}
        parts = [(name, type(child)) for name, child in module.named_children()]
        key = probe, type(module), repr((settings, parts, [p.shape for p in module.parameters()]))
        if key not in verdicts:
            verdicts[key] = probe(module)
        return verdicts[key]

    for module in (module for module in model.modules() if "forward" not in vars(module)):
        if _looks_like_a_norm(module) and (offsets := cached(_norm_offsets, module)):
            vars(module)["forward"] = functools.partial(_norm, module, offsets[0])
            norms.append((len(module.weight), offsets[0]))
        elif type(module) is nn.Embedding and module.max_norm is None and not module.scale_grad_by_freq:
            vars(module)["forward"] = functools.partial(_look_up, module)
    for layer in default_units(model):
        for module in (module for module in layer.modules() if "forward" not in vars(module)):
            if type(module) is nn.Linear and has_cpu_kernels(device):
                use_our_linear(module)
            elif own_children(module).keys() == {*_MATRICES, "act_fn"} and cached(_is_swiglu, module):
                vars(module)["forward"] = functools.partial(_feed_forward, module)
            elif (routing := routing_of(module)) and is_fused_experts(module):
                routing.gate = cached(_gate_of, module)
                if routing.gate == Gate():
                    set_gate(module, functools.partial(_gate, module))
            elif forward := _with_our_rotary(type(module).forward):
                vars(module)["forward"] = types.MethodType(forward, module)
        for module in layer.modules():
            join_siblings(module, ("q_proj", "k_proj", "v_proj"))
            join_siblings(module, _MATRICES[:2])
    return norms


def _watch_attention(model: Any) -> None:
    """Intercept torch's sdpa, in attention modules alone if possible: intercepting slows every other torch call."""
    for layer in default_units(model):
        watched = [child for child in layer.children() if any(hasattr(m, "is_causal") for m in child.modules())]
        for part in watched if watched and all(map(_has_forward, watched)) else [layer]:
            vars(part)["forward"] = with_fast_attention(part.forward)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _look_up(module: nn.Embedding, input: Tensor) -> Tensor:
    if type(module) is nn.Embedding:
        out = embedding.kernel(module.weight, input, module.padding_idx)
        if out is not NotImplemented:
            return out
    return type(module).forward(module, input)


def _eps(module: nn.Module) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def _looks_like_a_norm(module: nn.Module) -> bool:
    dims = {name: p.ndim for name, p in module.named_parameters()}
    return (
        dims == {"weight": 1}
        and isinstance(_eps(module), float)
        and not own_children(module)
        and not own_buffers(module)
    )


def _norm(module: Any, offset: float | None, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 1 and not kwargs:
        out = without_fast_attention(rms_norm.kernel, args[0], module.weight, _eps(module), offset)
        if out is not NotImplemented:
            return out
    return type(module).forward(module, *args, **kwargs)


def _norm_offsets(module: Any) -> list[float | None]:
    """The values of `offset` with which `rms_norm` computes the same as this module."""

    def theirs(x: Tensor, weight: Tensor) -> Tensor:
        twin = _training_copy(module)
        own_parameters(twin)["weight"] = weight
        return twin.forward(x)

    def fits(offset: float | None) -> bool:
        width, ours = len(module.weight), functools.partial(rms_norm.plain, eps=_eps(module), offset=offset)
        return all(_same(theirs, ours, [(*rows, width), (width,)]) for rows in [(3,), (2, 3), (1, 2, 3)])

    return [*filter(fits, (None, 0.0, 1.0))]


def _feed_forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) != 1 or kwargs:
        return type(module).forward(module, *args, **kwargs)
    parts = [own_children(module)[name] for name in _MATRICES]
    # Keeps the bits: as siblings, the gate and the up sum their input gradients exactly as the fused kernel does.
    if all(is_our_linear(part) and part.bias is None and not was_hooked(part) for part in parts):
        out = without_fast_attention(feed_forward.kernel, args[0], *(part.weight for part in parts))
        if out is not NotImplemented:
            return out
    return module.down_proj(swiglu(module.gate_proj(args[0]), module.up_proj(args[0])))


def _is_swiglu(module: Any) -> bool:
    if own_parameters(module) or own_buffers(module) or module.act_fn.state_dict():
        return False  # A sample cannot show what these tensors will hold in training.

    def theirs(x: Tensor, *factors: Tensor) -> Tensor:
        twin = _training_copy(module)
        own_children(twin).update({name: factor.mul for name, factor in zip(_MATRICES, factors, strict=True)})
        return twin.forward(x)

    def ours(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return down * swiglu.plain(gate * x, up * x)

    return _same(theirs, ours, [(2, 9, 32), (32,), (32,), (32,)])


def _gate(module: Any, gate_up: Tensor) -> Tensor:
    out = swiglu.kernel(gate_up)
    return stock_gate(module, gate_up) if out is NotImplemented else out


def _gate_of(module: Any) -> Gate | None:
    same = (gate for gate in likely_gates(module) if _same(activation_of(module), gate, [(18, 64)]))
    return None if [*module.buffers()] else next(same, None)


@functools.cache
def _with_our_rotary(forward: Any) -> Any:
    """A copy of an attention module's forward that applies RoPE with our kernel. None if the kernel does not fit."""
    theirs = rotary_of(forward)
    return with_rotary(forward, functools.partial(_rotary, theirs)) if theirs and _rotates_halves(theirs) else None


def _rotary(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    out = without_fast_attention(rotate.kernel, *args) if len(args) == 4 and not kwargs else NotImplemented
    return theirs(*args, **kwargs) if out is NotImplemented else out


def _rotates_halves(theirs: Callable[..., Any]) -> bool:
    return _same(
        lambda *inputs: torch.cat(theirs(*inputs), dim=1),
        lambda *inputs: torch.cat(rotate.plain(*inputs), dim=1),
        [(2, 4, 3, 8), (2, 2, 3, 8), (2, 3, 8), (2, 3, 8)],
    )


def _training_copy(module: nn.Module) -> Any:
    """In training mode, so that a sample shows any dropout."""
    twin = shallow_copy(module)
    twin.training = True
    return twin


def _same(theirs: Callable[..., Tensor], ours: Callable[..., Tensor], shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether two functions have equal bf16 values and close gradients, and draw no random numbers.

    The inputs have three magnitudes, because only small ones show an epsilon, and only large ones a clamp.
    """
    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        state = torch.get_rng_state()
        for size in (1e-3, 1.0, 1e3):
            drawn = (torch.randn(shape, generator=generator, device="cpu") * size for shape in shapes)
            inputs = [values.bfloat16().requires_grad_() for values in drawn]
            try:
                results = [function(*inputs) for function in (theirs, ours)]
                mix = torch.randn(results[1].shape, generator=generator, device="cpu").bfloat16()
                gradients = [torch.autograd.grad(result, inputs, mix) for result in results]
            except Exception:  # The model's function takes other arguments or other shapes.
                return False
            close = all((a - b).float().norm() <= 0.02 * b.float().norm() for a, b in zip(*gradients, strict=True))
            if not close or results[0].dtype != results[1].dtype or not torch.equal(*results):
                return False
        return torch.equal(state, torch.get_rng_state())
