"""The trials of the optimizer kernels, which must match their plain forms bit for bit with a run's own options."""

import torch

from ductile.kernels import updates
from ductile.kernels.trials.state import buffers, require_plain_bits
from ductile.kernels.trials.trial import Trial

_FACTORS = (0.37, 1.0, 1.0, 0.11)  # for each piece of a trial
_DECAYS = (0.1, 0.2, 0.0, 0.0)


def adamw_trials(stored: torch.dtype, state: torch.dtype, amsgrad: bool, cautious: bool) -> list[Trial]:
    """`stored` is the weight's dtype. If `state` differs from it, the optimizer keeps a master weight."""
    return [Trial("adamw", _try_adamw, (stored, state, amsgrad, cautious))]


def muon_trials(
    stored: torch.dtype, state: torch.dtype, direction: torch.dtype, nesterov: bool, cautious: bool
) -> list[Trial]:
    return [
        Trial("move_momentum", _try_momentum, (state, direction, nesterov)),
        Trial("apply_updates", _try_applying, (stored, state, direction, cautious)),
    ]


def _try_adamw(device: torch.device, stored: torch.dtype, state: torch.dtype, amsgrad: bool, cautious: bool) -> None:
    weight, gradient, mean, square, largest, copy = buffers(state, torch.float32, state, state, state, stored)
    require_plain_bits(
        updates.adamw,
        device,
        [weight, gradient, mean, square.abs(), largest.abs(), copy],
        lambda rows: [
            [
                updates.AdamWPiece(w, g, m, v, top if amsgrad else None, None if stored == state else c, f, clock, d)
                for (w, g, m, v, top, c), f, clock, d in zip(rows, _FACTORS, (1, 7, 1, 9000), _DECAYS, strict=True)
            ],
            updates.AdamWRule(0.03, (0.9, 0.95), 1e-8, cautious),
        ],
    )


def _try_momentum(device: torch.device, state: torch.dtype, direction: torch.dtype, nesterov: bool) -> None:
    require_plain_bits(
        updates.move_momentum,
        device,
        buffers(state, torch.float32, direction),
        lambda rows: [
            [
                updates.MomentumPiece(momentum, gradient, out, factor, 1 - lost)
                for (momentum, gradient, out), factor, lost in zip(rows, _FACTORS, _DECAYS, strict=True)
            ],
            0.95,
            0.9 if nesterov else None,
        ],
    )


def _try_applying(
    device: torch.device, stored: torch.dtype, state: torch.dtype, direction: torch.dtype, cautious: bool
) -> None:
    require_plain_bits(
        updates.apply_updates,
        device,
        buffers(state, direction, stored),
        lambda rows: [
            [
                updates.UpdatePiece(weight, update, None if stored == state else copy, rate, decay)
                for (weight, update, copy), rate, decay in zip(rows, _FACTORS, _DECAYS, strict=True)
            ],
            cautious,
        ],
    )
