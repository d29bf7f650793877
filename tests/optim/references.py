"""Plain fp64 references for AdamW, clipping and Muon, shared by the tests on the CPU and on the GPU."""

import torch

from ductile import Clip, Role

CLIPS = {
    Clip(norm=2.0): lambda ps: torch.nn.utils.clip_grad_norm_(ps, 2.0),
    Clip(value=0.5): lambda ps: torch.nn.utils.clip_grad_value_(ps, 0.5),
    Clip(tensor_norm=3.0): lambda ps: [torch.nn.utils.clip_grad_norm_(p, 3.0) for p in ps],
    Clip(0.5, 30.0, 20.0): lambda ps: [
        torch.nn.utils.clip_grad_value_(ps, 0.5),
        *(torch.nn.utils.clip_grad_norm_(p, 30.0) for p in ps),
        torch.nn.utils.clip_grad_norm_(ps, 20.0),
    ],
}
STACK_ROLES = {
    "experts": Role("muon", stack=True, parts=2),
    "fused": Role("muon", stack=True, transposed=True, parts=2, interleaved=True),
}


def torch_adamw(steps, start, clip=lambda parameters: None, **options):
    parameters = {name: tensor.double().requires_grad_() for name, tensor in start.items()}
    optimizer = torch.optim.AdamW(parameters.values(), **options)
    for gradients in steps:
        for name, parameter in parameters.items():
            parameter.grad = gradients[name].double() if name in gradients else None
        clip(list(parameters.values()))
        optimizer.step()
    state = {name: parameter.detach() for name, parameter in parameters.items()}
    for name, parameter in parameters.items():
        state |= {f"{kind.replace('step', 'clock')}/{name}": t for kind, t in optimizer.state[parameter].items()}
    return state


def matrices_of(name, tensor):
    if name == "experts":
        return [half for expert in tensor for half in (expert[:11], expert[11:])]
    if name == "fused":
        return [half.T for expert in tensor for half in (expert[:, ::2], expert[:, 1::2])]
    return [tensor] if tensor.numel() else []


def newton_schulz(x, coefficients, steps=5):
    if len(x) > x.shape[1]:
        return newton_schulz(x.T, coefficients, steps).T
    x = x / max(x.norm(), 1e-7)
    for a, b, c in [*coefficients, *coefficients[-1:] * steps][:steps]:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
