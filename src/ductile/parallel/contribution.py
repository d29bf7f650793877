"""What one microbatch adds to a window. It is checked before backward."""

import math
import numbers
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.state.window_record import WORK_DTYPES, Totals
from ductile.transport.device import download_together


class MicrobatchSummary(NamedTuple):
    """The numbers that a rank tells the others about its microbatch. It travels as a JSON list."""

    weight: float
    targets: int
    loss: float
    auxiliary: float
    terms: list[float]  # the elements of the auxiliary loss, if it is a vector
    tally_length: int

    def totals(self) -> Totals:
        return Totals(self.weight, self.targets, 1, self.loss, self.auxiliary, terms=tuple(self.terms))


@dataclass(frozen=True, eq=False)
class Contribution:
    """The arguments of `Window.backward`."""

    loss: Tensor
    count: int | Tensor
    weight: float | Tensor | None
    auxiliary: Tensor | None
    tally: Tensor | None

    def summarise(self, ran: bool) -> tuple[MicrobatchSummary, Tensor | None]:
        """Check the arguments, and return their summary and the tally on the host. This is a round's one host sync.

        `ran` says whether the model was called in this round.
        """
        _require_scalar(self.loss, "loss")
        if not self.loss.requires_grad:
            raise InputError("the loss is not differentiable: it is detached, or was computed under torch.no_grad()")
        if not ran:
            raise InputError("the loss does not come from a call of the model in this round")
        is_vector = isinstance(self.auxiliary, Tensor) and self.auxiliary.ndim == 1
        if self.auxiliary is not None:
            _require_scalar(self.auxiliary.sum() if is_vector else self.auxiliary, "auxiliary loss")
        loss, count, weight, auxiliary, tally = download_together(
            self.loss, self.count, self.weight, self.auxiliary, self.tally
        )
        count, weight = count_and_weight(count, weight)
        if tally is not None and not (
            isinstance(tally, Tensor) and tally.ndim == 1 and len(tally) and tally.dtype in (torch.int32, torch.int64)
        ):
            raise InputError("the tally must be a vector of integers")
        terms = [] if auxiliary is None else auxiliary.reshape(-1).tolist()
        length = 0 if tally is None else len(tally)
        return MicrobatchSummary(weight, count, loss.item(), sum(terms, 0.0), terms if is_vector else [], length), tally

    def objective(self) -> Tensor:
        return self.loss if self.auxiliary is None else self.loss + self.auxiliary.sum()


def count_and_weight(count: object, weight: object) -> tuple[int, float]:
    """The checked count and weight as Python numbers. The weight defaults to the count."""
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.item()
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 0 <= int(count) < 2**63:
        raise InputError(f"the count must be one integer that is not negative, not {count!r}")
    if weight is None:
        weight = count
    if isinstance(weight, Tensor) and weight.numel() == 1 and weight.dtype in WORK_DTYPES:
        weight = weight.item()
    narrow = getattr(weight, "itemsize", 8) < 4
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or narrow or not 0 <= float(weight) < math.inf:
        raise InputError(f"the weight must be one finite fp32 or fp64 number that is not negative, not {weight!r}")
    return int(count), float(weight)


def _require_scalar(loss: object, what: str) -> None:
    if not isinstance(loss, Tensor) or loss.ndim or not loss.is_floating_point():
        found = f"{loss.dtype} of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"the {what} must be a floating scalar tensor, not {found}")
