"""What one microbatch adds to a window. It is checked before backward."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ductile.errors import InputError, nearest, require_same
from ductile.layout.grid import Grid
from ductile.parallel.model import ShardedModel
from ductile.parallel.round import Round
from ductile.state.placement import Placement
from ductile.state.window_record import WORK_DTYPES, Totals
from ductile.transport.device import download_together
from ductile.transport.group import Group

Metric = Tensor | float | tuple[Tensor | float, Tensor | float]
"""A sum that is divided by its microbatch's weight, or a sum and its own weight."""


class MicrobatchSummary(NamedTuple):
    """The numbers that a rank tells the others about its microbatch. It travels as a JSON list."""

    weight: float
    targets: int
    loss: float
    auxiliary: float
    terms: list[float]  # the elements of the auxiliary loss, if it is a vector
    tally_length: int
    metrics: dict[str, tuple[float, float]]

    def totals(self) -> Totals:
        return Totals(self.weight, self.targets, 1, self.loss, self.auxiliary, (), tuple(self.terms), self.metrics)


@dataclass(frozen=True, eq=False)
class Contribution:
    """The arguments of `Window.backward`."""

    loss: Tensor
    count: int | Tensor
    weight: float | Tensor | None
    auxiliary: Tensor | None
    tally: Tensor | None
    metrics: Mapping[str, Metric]

    def summarise(self, ran: bool, *, trained: bool = True) -> tuple[MicrobatchSummary, Tensor | None]:
        """Check the arguments, and return their summary and the tally on the host. This is a round's one host sync.

        `ran` says whether the model was called in this round. An evaluation's loss is not `trained`.
        """
        _require_scalar(self.loss, "loss")
        if trained and not self.loss.requires_grad:
            raise InputError("the loss is not differentiable: it is detached, or was computed under torch.no_grad()")
        if not ran:
            raise InputError("the loss does not come from a call of the model in this round")
        is_vector = isinstance(self.auxiliary, Tensor) and self.auxiliary.ndim == 1
        if self.auxiliary is not None:
            _require_scalar(self.auxiliary.sum() if is_vector else self.auxiliary, "auxiliary loss")
        pairs = [_sum_and_weight(name, metric) for name, metric in self.metrics.items()]
        loss, count, weight, auxiliary, tally, *numbers = download_together(
            self.loss, self.count, self.weight, self.auxiliary, self.tally, *(n for pair in pairs for n in pair)
        )
        count, weight = count_and_weight(count, weight)
        numbers = [weight if number is None else float(number) for number in numbers]
        metrics = dict(zip(self.metrics, zip(numbers[::2], numbers[1::2], strict=True), strict=True))
        if tally is not None and not (
            isinstance(tally, Tensor) and tally.ndim == 1 and len(tally) and tally.dtype in (torch.int32, torch.int64)
        ):
            raise InputError("the tally must be a vector of integers")
        terms = [] if auxiliary is None else auxiliary.reshape(-1).tolist()
        length = 0 if tally is None else len(tally)
        summary = weight, count, loss.item(), sum(terms, 0.0), terms if is_vector else [], length, metrics
        return MicrobatchSummary(*summary), tally

    def objective(self) -> Tensor:
        return self.loss if self.auxiliary is None else self.loss + self.auxiliary.sum()


def summary_of(
    microbatch: Contribution | None, model: ShardedModel, round_: Round, *, ran: bool
) -> tuple[MicrobatchSummary | None, Tensor | None]:
    """`Contribution.summarise`, after checking what the forward pass did to the model. An idle rank has none."""
    model.state.require_same_parameters()
    if microbatch is None:
        return None, None
    model.rounds.require_same_buffers()
    summary, tally = microbatch.summarise(ran)
    if math.isnan(summary.loss):
        round_.require_valid_choices()
    return summary, tally


def summaries_by_rank(votes: Sequence[Any]) -> list[MicrobatchSummary | None]:
    """Read each rank's pair of its window's settings and its summary. The settings must all be the same."""
    for other, (settings, _) in enumerate(votes):
        for what, value in settings.items():
            require_same(f"ranks 0 and {other}", what, votes[0][0][what], value)
    return [MicrobatchSummary(*fields) if fields else None for _, fields in votes]


def in_microbatch_order(by_rank: Sequence[MicrobatchSummary | None], grid: Grid, done: int) -> list[MicrobatchSummary]:
    """One summary for each microbatch of the round that follows `done` others. The ranks that share one must agree."""
    leaders = []
    for leader, *others in grid.microbatch_groups():
        leaders.append(leader)
        for rank in others:
            if repr(by_rank[rank]) != repr(by_rank[leader]):  # As text, a NaN equals itself.
                first, second = (
                    f"{summary.targets} targets with the loss {summary.loss}" if summary else "nothing"
                    for summary in (by_rank[leader], by_rank[rank])
                )
                kind = "tensor" if rank - leader < grid.tensor else "context"
                raise InputError(f"{kind} ranks {leader} and {rank} share a microbatch, but ran {first} and {second}")
    leaders.sort(key=lambda rank: grid.turn(rank, done))
    return [summary for rank in leaders if (summary := by_rank[rank])]


def add_tallies(
    tally: tuple[int, ...], mine: Tensor | None, summaries: Sequence[MicrobatchSummary], group: Group
) -> tuple[int, ...]:
    """Collective, if any rank has a tally. A window's tally plus those of the round that has these summaries."""
    lengths = {summary.tally_length for summary in summaries}
    if not lengths - {0}:
        return tally
    if len(lengths := (lengths | {len(tally)}) - {0}) > 1:
        raise InputError(f"a window's tallies must have one length, not {sorted(lengths)}")
    added = torch.zeros(*lengths, dtype=torch.int64) if mine is None else mine.to(torch.int64, copy=True)
    group.all_reduce(added, dist.ReduceOp.SUM)
    return tuple((added + torch.tensor(tally or 0)).tolist())


def check_gradients(gradients: Mapping[str, Tensor], placements: Mapping[str, Placement]) -> None:
    """Refuse anything but floating pieces of trainable parameters."""
    for name, gradient in gradients.items():
        if name not in placements:
            raise InputError(f"the model has no parameter {name}.{nearest(name, placements)}")
        if not placements[name].trainable:
            raise InputError(f"{name} is frozen, and cannot take a gradient")
        if not (isinstance(gradient, Tensor) and gradient.is_floating_point()):
            raise InputError(f"the gradient of {name} is not a floating tensor")
        placements[name].require_fits("gradient", gradient, gradient.dtype)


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


def _sum_and_weight(name: object, metric: object) -> tuple[object, object]:
    parts = metric if isinstance(metric, tuple) and len(metric) == 2 else (metric,)
    single = all(part.numel() == 1 if isinstance(part, Tensor) else isinstance(part, numbers.Real) for part in parts)
    if not (isinstance(name, str) and single):
        raise InputError(f"the metric {name!r} must have a name, and be one number or a pair of a sum and its weight")
    total, weight, *_ = (*(part.detach() if isinstance(part, Tensor) else part for part in parts), None)
    return total, weight


def _require_scalar(loss: object, what: str) -> None:
    if not isinstance(loss, Tensor) or loss.ndim or not loss.is_floating_point():
        found = f"{loss.dtype} of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"the {what} must be a floating scalar tensor, not {found}")
