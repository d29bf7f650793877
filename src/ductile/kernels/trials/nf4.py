"""The trial of NF4 decoding."""

import torch

from ductile.kernels.nf4 import decode_nf4
from ductile.kernels.trials.trial import Trial, random_tensors, require_same_bits


def trials(dtype: torch.dtype) -> list[Trial]:
    return [Trial(decode_nf4.name, _decode, (dtype,))]


def _decode(device: torch.device, dtype: torch.dtype) -> None:
    codes = (torch.arange(131 * 32, device="cpu") * 37 % 257).to(torch.uint8).view(131, 32)
    (scales,) = random_tensors(codes.device, torch.float32, (131, 1))
    ours = decode_nf4.on(device.type)(codes.to(device), scales.to(device), dtype)
    require_same_bits([ours], [decode_nf4.plain(codes, scales, dtype)], "differs from its plain form")
