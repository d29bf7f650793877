"""The trial of the cross-entropy."""

import torch

from ductile.kernels.loss import cross_entropy
from ductile.kernels.trials.trial import Trial, random_tensors, require_close, require_same_bits


def trials(dtype: torch.dtype) -> list[Trial]:
    return [Trial(cross_entropy.name, _cross_entropy, (dtype, vocabulary)) for vocabulary in (101, 9008)]


def _cross_entropy(device: torch.device, dtype: torch.dtype, vocabulary: int) -> None:
    kernel, (logits, factors) = cross_entropy.on(device.type), random_tensors(device, dtype, (3, vocabulary), (3,))
    labels, factors = torch.tensor([0, 57, vocabulary - 1], device=device), factors.float()
    ours, plain, last = logits * 4, logits.float() * 4, logits[2:] * 4
    losses = kernel(ours, labels, factors)
    require_close([losses], [cross_entropy.plain(plain, labels, factors)], torch.float32)
    require_close([ours], [plain], dtype)
    alone = kernel(last, labels[2:].clone(), factors[2:].clone())
    require_same_bits([alone, last], [losses[2:], ours[2:]], "depends on a row's neighbours")
