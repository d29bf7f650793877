"""The trials of RMSNorm, SwiGLU and RoPE."""

import functools
from collections.abc import Iterable

import torch

from ductile.kernels.layers import rms_norm, rotate, swiglu
from ductile.kernels.trials.trial import Trial, random_tensors, require_rows_alone


def trials(dtype: torch.dtype, norms: Iterable[tuple[int, float | None]]) -> list[Trial]:
    """`norms` has the width and the offset of each of a model's norms."""
    found = [Trial(rms_norm.name, _norm, (dtype, *norm)) for norm in norms]
    return [*found, Trial(swiglu.name, _gate, (dtype,)), Trial(rotate.name, _rotary, (dtype,))]


def _norm(device: torch.device, dtype: torch.dtype, width: int, offset: float | None) -> None:
    kernel, plain = (
        functools.partial(form, eps=0.1, offset=offset) for form in (rms_norm.on(device.type), rms_norm.plain)
    )
    require_rows_alone(kernel, plain, *random_tensors(device, dtype, (7, width), (width,)), shared=1)


def _gate(device: torch.device, dtype: torch.dtype) -> None:
    for shapes in [(19, 76)], [(19, 272), (19, 272)]:
        require_rows_alone(swiglu.on(device.type), swiglu.plain, *random_tensors(device, dtype, *shapes))


def _rotary(device: torch.device, dtype: torch.dtype) -> None:
    for width in (10, 64):
        query, key, cos, sin = random_tensors(
            device, dtype, (4, 3, 5, width), (4, 1, 5, width), (1, 5, width), (1, 5, width)
        )
        kernel, plain = (functools.partial(form, cos=cos, sin=sin) for form in (rotate.on(device.type), rotate.plain))
        require_rows_alone(kernel, plain, query, key)
