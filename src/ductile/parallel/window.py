"""The window: gradient accumulation for one optimizer step, with the weight that the sums are divided by."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from ductile.errors import InputError, StateError, nearest, require_same
from ductile.parallel.buckets.tensor_buckets import require_equal_gradients
from ductile.parallel.contribution import Contribution, Metric, MicrobatchSummary, count_and_weight
from ductile.parallel.model import ShardedModel
from ductile.parallel.sums import Accumulator, Sums
from ductile.state.placement import require_same_placements
from ductile.state.window_record import Totals, WindowHeader, WindowRecord, check_window


@dataclass(frozen=True, eq=False)
class Gradients:
    """A finished window: this rank's flat piece of each gradient that is present, and the totals."""

    pieces: Mapping[str, Tensor]
    totals: Totals
    scale: float = 1.0  # the loss scale that has not been divided out yet


class Window:
    """Accumulates gradients in the order of the microbatches, whichever ranks ran them.

    In each round, this rank runs the round's `turn`-th microbatch. The window can be saved after any round.
    `dtype` is the dtype of the sums, fp32 or fp64. Each loss is multiplied by `scale`, for fp16.
    """

    def __init__(self, model: ShardedModel, *, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> None:
        check_window(dtype, scale, Totals())
        if model.grid.replicas > 1 and dtype != torch.float32:
            raise InputError(f"replicas are added in fp32, so their window cannot be {dtype}")
        self.model = model
        self._replica = model.grid.replica_of(model.group.rank) if model.grid.replicas > 1 else None
        self._scale = float(scale)
        self._sums = Sums(model.state.buckets, [name for name, p in model.placements.items() if p.trainable], dtype)
        self.clear()

    @property
    def totals(self) -> Totals:
        return self._totals

    @property
    def turn(self) -> int:
        """Which of the next round's `model.grid.data_ranks` microbatches is this rank's.

        Without replicas and tensor parallelism, that is its rank.
        """
        return self.model.grid.turn(self.model.group.rank, self._totals.microbatches)

    @property
    def dtype(self) -> torch.dtype:
        return self._sums.dtype

    @property
    def scale(self) -> float:
        """The loss scale. It can be set only between windows."""
        return self._scale

    @scale.setter
    def scale(self, scale: float) -> None:
        check_window(self.dtype, scale, Totals())
        if self._totals.microbatches and scale != self._scale:
            raise StateError(f"the loss scale is fixed for a window: it is {self._scale}, and cannot become {scale}")
        self._scale = float(scale)

    def backward(
        self,
        loss: Tensor,
        *,
        count: int | Tensor,
        weight: float | Tensor | None = None,
        auxiliary: Tensor | None = None,
        tally: Tensor | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        """Collective. Add this rank's microbatch, and end the round.

        `loss` is the unnormalised, weighted sum over its `count` targets. `weight` is the sum of their weights, by
        default `count`; it never multiplies the loss. `auxiliary` is a further loss on the same scale, which has its
        own total. It may be a vector of losses, each of which also gets a total in `terms`. `tally` is a vector of
        integers to add up, such as router counts. `metrics` are weighted sums like the loss that are not trained on.
        One that has a weight of its own is given as (sum, weight).

        After an `InputError` the window is unchanged, and the round starts again from its forward pass.
        """
        self._run_round(Contribution(loss, count, weight, auxiliary, tally, metrics or {}))

    def idle(self) -> None:
        """Collective. Take part in a round with no microbatch. Whatever this rank ran in the round is dropped."""
        self._run_round(None)

    def clear(self) -> None:
        """Drop everything in the window. Call it on all ranks."""
        self._totals = Totals()
        self._sums.clear()
        self._interrupted = False
        self.model.rounds.drop_kept_weights()

    def _run_round(self, microbatch: Contribution | None) -> None:
        model, rounds, grid, rank = self.model, self.model.rounds, self.model.grid, self.model.group.rank
        ran = rounds.current is not None
        round_ = rounds.current or rounds.begin(training=True)
        try:
            round_.finish_forward()
            rounds.agree("the backward pass")
            with model.group.together() as vote:
                self.require_intact()
                model.state.require_same_parameters()
                if microbatch:
                    rounds.require_same_buffers()
                mine, own_tally = microbatch.summarise(ran) if microbatch else (None, None)
                if mine and math.isnan(mine.loss):
                    round_.require_valid_choices()
                vote.value = [self._scale, mine]
            for other, (scale, _) in enumerate(vote.values):
                require_same(f"ranks 0 and {other}", "the loss scale", vote.values[0][0], scale)
            by_rank = [MicrobatchSummary(*fields) if fields else None for _, fields in vote.values]
            summaries = self._in_microbatch_order(by_rank)
            totals = self._totals_with(summary.totals() for summary in summaries)
            lengths = {summary.tally_length for summary in summaries}
            tally = self._tally_with(own_tally if grid.tensor_rank(rank) == 0 else None, lengths)

            replica = grid.ranks_of_replica(grid.replica_of(rank))
            accumulator = Accumulator(self._sums, {grid.rank_in_replica(peer) for peer in replica if by_rank[peer]})
            self._interrupted = True  # until the last unit's gradients have been added
            round_.backward(microbatch.objective() if microbatch else None, self._scale, accumulator)
            if grid.tensor > 1:
                require_equal_gradients(model.state.buckets, model.group)
            self._mark_present(accumulator.reached)
            self._totals, self._interrupted = replace(totals, tally=tally), False
        finally:
            rounds.end()

    def _in_microbatch_order(self, by_rank: Sequence[MicrobatchSummary | None]) -> list[MicrobatchSummary]:
        """One summary for each microbatch of the round. Tensor ranks must have reported the same one."""
        grid, leaders = self.model.grid, []
        for leader, *others in grid.tensor_groups():
            leaders.append(leader)
            for rank in others:
                if repr(by_rank[rank]) != repr(by_rank[leader]):  # As text, a NaN equals itself.
                    first, second = (
                        f"{summary.targets} targets with the loss {summary.loss}" if summary else "nothing"
                        for summary in (by_rank[leader], by_rank[rank])
                    )
                    raise InputError(
                        f"tensor ranks {leader} and {rank} share a microbatch, but ran {first} and {second}"
                    )
        leaders.sort(key=lambda rank: grid.turn(rank, self._totals.microbatches))
        return [summary for rank in leaders if (summary := by_rank[rank])]

    def require_intact(self) -> None:
        """Refuse a window that holds only a part of a round's gradients."""
        if self._interrupted:
            raise StateError(
                "a backward pass failed half way, so the window's sums are wrong. Load or clear the window"
            )

    def _tally_with(self, mine: Tensor | None, lengths: set[int]) -> tuple[int, ...]:
        """Collective, if any rank has a tally. The window's tally plus this round's, which have these lengths."""
        if not lengths - {0}:
            return self._totals.tally
        if len(lengths := (lengths | {len(self._totals.tally)}) - {0}) > 1:
            raise InputError(f"a window's tallies must have one length, not {sorted(lengths)}")
        added = torch.zeros(*lengths, dtype=torch.int64) if mine is None else mine.to(torch.int64, copy=True)
        self.model.group.all_reduce(added, dist.ReduceOp.SUM)
        return tuple((added + torch.tensor(self._totals.tally or 0)).tolist())

    def add(
        self,
        gradients: Mapping[str, Tensor],
        *,
        count: int | Tensor,
        weight: float | Tensor | None = None,
        microbatches: int = 1,
        loss: float = 0.0,
    ) -> None:
        """Collective. Add flat pieces of gradients that are already scaled and summed over all ranks.

        The other arguments are their global totals, the same on every rank.
        """
        placements = self.model.placements
        with self.model.group.together() as vote:
            self.require_intact()
            self.model.state.require_same_parameters()
            count, weight = count_and_weight(count, weight)
            if type(microbatches) is not int or microbatches < 1:
                raise InputError(f"microbatches must be a positive integer, not {microbatches}")
            for name, gradient in gradients.items():
                if name not in placements:
                    raise InputError(f"the model has no parameter {name}.{nearest(name, placements)}")
                if not placements[name].trainable:
                    raise InputError(f"{name} is frozen, and cannot take a gradient")
                if not (isinstance(gradient, Tensor) and gradient.is_floating_point()):
                    raise InputError(f"the gradient of {name} is not a floating tensor")
                placements[name].require_fits("gradient", gradient, gradient.dtype)
            vote.value = [weight, count, microbatches, repr(float(loss))]
        vote.agreed("the weight, count, microbatches and loss")
        self._totals = self._totals_with([Totals(weight, count, microbatches, float(loss))])
        self._mark_present(gradients)
        if not self._replica:  # Only the first replica adds them, or the reduction would count them several times.
            self._sums.add_pieces(self.model.state.without_padding(gradients))

    def finish_sums(self) -> Gradients:
        """Empty the window, and return its sums, still scaled and not divided by the weight.

        With replicas it is collective. If they cannot be added, it raises `ReductionFailure` and the window is kept.
        """
        self.require_intact()
        finished = Gradients(self._sums.read_out(self.model.replicas), self._totals, self._scale)
        self.clear()
        return finished

    def finish(self) -> Gradients:
        """Empty the window, and return the gradient of the weighted mean loss. A weight of 0 gives zeros."""
        self.require_intact()
        if not self._totals.microbatches:
            raise InputError("a window of no microbatches has no mean")
        sums = self.finish_sums()
        self._sums.normalise([*sums.pieces.values()], self._scale, sums.totals.weight)
        return Gradients(sums.pieces, sums.totals)

    def header(self) -> WindowHeader:
        """A record's totals and placements, without its gradients. `header.join(gradients)` makes a record."""
        replicas = None if self._replica is None else self.model.grid.replicas
        return WindowHeader(
            self.model.state.floating, self._totals, self.dtype, self._scale, self._replica, replicas=replicas
        )

    def record(self, device: torch.device | str | None = None) -> WindowRecord:
        """A copy of this rank's window, by default on its own device."""
        return self.view().to(device or self.model.group.device)

    def load(self, record: WindowRecord) -> None:
        """Collective. Replace the window with a record of the same placements, work dtype and scale."""
        with self.model.group.together() as vote:
            self.check_record(record)
            require_same("the record and the window", "the scale", record.header.scale, self._scale)
            present = sum(1 << index for index, name in enumerate(self._sums.names) if name in record.gradients)
            vote.value = f"{record.header.totals}, present {present:x}"
        vote.agreed("the window to load")
        self.adopt(record)

    def view(self) -> WindowRecord:
        """Like `record`, but its tensors are the live sums."""
        self.require_intact()
        return WindowRecord(self.header(), self._sums.pieces())

    def check_record(self, record: WindowRecord) -> None:
        """Refuse a record that does not fit this rank's window. It does not communicate."""
        record.check()
        if record.header.replica is not None and self._replica is None:
            raise StateError(f"the record holds only replica {record.header.replica}'s part of the window")
        saved, live = ((header.replica, header.replicas) for header in (record.header, self.header()))
        require_same("the record and the window", "the replica and the number of replicas", saved, live)
        require_same("the record and the window", "the work dtype", record.header.dtype, self.dtype)
        require_same_placements(record.header.placements, self.model.state.floating)

    def adopt(self, record: WindowRecord) -> None:
        """The last step of `load`, for a record that all ranks have already checked. It takes the record's scale."""
        self.clear()
        self._totals, self._scale = record.header.totals, record.header.scale
        self._sums.load(self.model.state.without_padding(record.gradients))

    def _mark_present(self, names: Iterable[str]) -> None:
        """Collective, until every gradient is present. A gradient that any rank has had is present on all ranks."""
        if absent := [name for name in self._sums.names if name not in self._sums.present]:
            reached = set(names)
            flags = torch.tensor([name in reached for name in absent], dtype=torch.uint8, device="cpu")
            found = self.model.group.all_reduce(flags, dist.ReduceOp.MAX).tolist()
            self._sums.present.update(name for name, flag in zip(absent, found, strict=True) if flag)

    def _totals_with(self, additions: Iterable[Totals]) -> Totals:
        totals = sum(additions, self._totals)
        check_window(self.dtype, self._scale, totals)
        return totals
