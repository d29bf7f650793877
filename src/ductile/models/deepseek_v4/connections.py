"""Running a transformers model's hyper-connections through ours."""

import functools
from typing import Any

import torch
from torch import Tensor

from ductile.nn.mhc import Mixing, read_streams

_MARKS = ("fn", "base", "scale", "hc_mult", "hc_sinkhorn_iters", "hc_eps", "input_norm")


def use_our_connections(model: Any) -> None:
    """Replace the forward of each hyper-connection that ours matches. Layers still write to the streams themselves."""
    fits: dict[tuple[type, Mixing], bool] = {}
    for module in model.modules():
        if all(hasattr(module, mark) for mark in _MARKS):
            norm_eps = getattr(module.input_norm, "variance_epsilon", getattr(module.input_norm, "eps", 0.0))
            mixing = Mixing(module.hc_sinkhorn_iters, norm_eps, module.hc_eps, transposed=True)
            if (key := (type(module), mixing)) not in fits:
                fits[key] = _computes_the_same(module, mixing)
            if fits[key]:
                module.forward = functools.partial(_forward, module, mixing)


def _forward(module: Any, mixing: Mixing, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    read, post, mix, _ = read_streams(hidden_streams, module.fn, module.base, module.scale, mixing)
    return post, mix.mT, read


@torch.no_grad()
def _computes_the_same(module: Any, mixing: Mixing) -> bool:
    """Whether the module and `read_streams` agree on a small random sample."""
    generator, n, width = torch.Generator().manual_seed(0), module.hc_mult, 3
    shapes = {"fn": (n * (2 + n), n * width), "base": (n * (2 + n),), "scale": (3,), "streams": (1, 5, n, width)}
    values = {name: torch.randn(shape, generator=generator, dtype=torch.float32) for name, shape in shapes.items()}
    streams = values.pop("streams")
    read, post, mix, _ = read_streams(streams, values["fn"], values["base"], values["scale"], mixing)
    try:
        theirs = torch.func.functional_call(module, values, (streams,))
        return all(torch.allclose(a, b, atol=1e-5) for a, b in zip((post, mix.mT, read), theirs, strict=True))
    except (RuntimeError, TypeError, ValueError):
        return False
