"""The window: gradient accumulation for one optimizer step, with the weight that the sums are divided by."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from ductile.errors import GridError, InputError, StateError, require_same
from ductile.parallel.buckets.tensor_buckets import require_equal_gradients
from ductile.parallel.contribution import (
    Contribution,
    Metric,
    add_tallies,
    check_gradients,
    count_and_weight,
    in_microbatch_order,
    summaries_by_rank,
    summary_of,
)
from ductile.parallel.fixed_sums import FixedSums
from ductile.parallel.model import ShardedModel
from ductile.parallel.replicas.reduction import ReductionFailure
from ductile.parallel.sums import Accumulator, Sums
from ductile.state.fixed_point import Forecast
from ductile.state.window_record import Gradients, Totals, WindowHeader, WindowRecord, check_sums, check_window


class Window:
    """Accumulates gradients in the order of the microbatches, whichever ranks ran them.

    In each round, this rank runs the round's `turn`-th microbatch. The window can be saved after any round.
    `dtype` is the dtype of the sums, fp32 or fp64. Each loss is multiplied by `scale`, for fp16.

    With `sums="fixed"` the sums are 64-bit integers, and do not depend on the replica count. `"auto"` is `"fixed"` if
    the model has replicas, and otherwise `"float"`, until it loads a saved window and takes on that one's kind.
    """

    def __init__(
        self,
        model: ShardedModel,
        *,
        dtype: torch.dtype = torch.float32,
        scale: float = 1.0,
        sums: Literal["auto", "float", "fixed"] = "auto",
    ) -> None:
        check_window(dtype, scale, Totals())
        check_sums(sums, dtype, model.grid.replicas)
        self.model = model
        self._replica = model.grid.replica_of(model.group.rank) if model.grid.replicas > 1 else None
        self._scale, self._choice = float(scale), sums
        names = [name for name, p in model.placements.items() if p.trainable]
        self._float = Sums(model.state.buckets, names, model.group, dtype)
        self._fixed = FixedSums(model.state.buckets, names, model.group)
        self._sums = self._fixed if model.grid.replicas > 1 else self._float
        self.clear()

    @property
    def totals(self) -> Totals:
        return self._totals

    @property
    def turn(self) -> int:
        """Which of the next round's `model.grid.data_ranks` microbatches is this rank's.

        Without replicas, tensor parallelism and context parallelism, that is its rank.
        """
        return self.model.grid.turn(self.model.group.rank, self._totals.microbatches)

    @property
    def dtype(self) -> torch.dtype:
        return self._sums.dtype

    @property
    def sums(self) -> Literal["float", "fixed"]:
        """The kind of this window's sums. One that was loaded open keeps its kind until it is finished."""
        return "fixed" if self._sums is self._fixed else "float"

    @property
    def forecast(self) -> Forecast:
        """What earlier windows have shown about the size of fixed sums. Records and checkpoints include it."""
        return self._fixed.forecast

    def expect(self, weight: float, forecast: Forecast | None = None) -> None:
        """Before a window, on all ranks: give the weight that it will have, so that fixed sums get a suitable grid.

        Any number will do that is in the same proportion to every window's weight. `forecast` replaces the window's.
        An open window keeps its grid, and ignores this call.
        """
        weight = count_and_weight(0, weight)[1]
        if not self._totals.microbatches:
            self._expected_weight, self._fixed.forecast = weight, forecast or self.forecast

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
        self._totals, self._expected_weight, self._shares = Totals(), 0.0, 1
        self._sums.clear()
        self._sums = {"float": self._float, "fixed": self._fixed}.get(self._choice, self._sums)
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
                mine, own_tally = summary_of(microbatch, model, round_, ran=ran)
                vote.value = [self._settings(), mine]
            by_rank = summaries_by_rank(vote.values)
            summaries = in_microbatch_order(by_rank, grid, self._totals.microbatches)
            totals = self._totals_with(summary.totals() for summary in summaries)
            leads = rank % grid.microbatch_ranks == 0  # All the ranks of a microbatch have its whole tally.
            tally = add_tallies(totals.tally, own_tally if leads else None, summaries, model.group)

            if summaries and not self._totals.microbatches:
                self._sums.open(self._scale, summaries[0].weight, self._expected_weight)
            replica = grid.ranks_of_replica(grid.replica_of(rank))
            accumulator = Accumulator(self._sums, {grid.rank_in_replica(peer) for peer in replica if by_rank[peer]})
            self._interrupted = True  # until the last unit's gradients have been added
            # Context ranks all have the whole loss. It counts once, and its gradient reaches the others' slices.
            scale = 0.0 if grid.context_rank(rank) else self._scale
            round_.backward(microbatch.objective() if microbatch else None, scale, accumulator)
            if grid.tensor > 1:
                require_equal_gradients(model.state.buckets, model.group)
            self._sums.mark_present(accumulator.reached)
            self._sums.end_round()
            self._totals, self._interrupted = replace(totals, tally=tally), False
            self._shares = max(self._shares, grid.microbatch_ranks if summaries else 1)
        finally:
            rounds.end()

    def _settings(self) -> dict[str, object]:
        """What all ranks must agree on before they add anything."""
        grid = [self._expected_weight, self.forecast.weight, self.forecast.shift] if self.sums == "fixed" else None
        return {"the loss scale": self._scale, "the kind of sums": self.sums, "the expected weight or forecast": grid}

    def require_intact(self) -> None:
        """Refuse a window that holds only a part of a round's gradients."""
        if self._interrupted:
            raise StateError(
                "a backward pass or a reduction failed half way, so the sums are wrong. Load or clear the window"
            )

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
        with self.model.group.together() as vote:
            self.require_intact()
            self.model.state.require_same_parameters()
            count, weight = count_and_weight(count, weight)
            if type(microbatches) is not int or microbatches < 1:
                raise InputError(f"microbatches must be a positive integer, not {microbatches}")
            check_gradients(gradients, self.model.placements)
            vote.value = [weight, count, microbatches, repr(float(loss)), self._settings()]
        vote.agreed("the weight, count, microbatches and loss, or the window's settings")
        totals = self._totals_with([Totals(weight, count, microbatches, float(loss))])
        if not self._totals.microbatches:
            self._sums.open(self._scale, weight, self._expected_weight)
        self._totals = totals
        self._sums.mark_present(gradients)
        if not self._replica:  # Only the first replica adds them, or the reduction would count them several times.
            self._sums.add_pieces(self.model.state.without_padding(gradients))
        self._sums.end_round()

    def finish_sums(self) -> Gradients:
        """Empty the window, and return its sums, still scaled and not divided by the weight.

        With replicas it is collective. If they cannot be added, it raises `ReductionFailure` and the window is kept.
        If fixed sums did not suit their grid, it raises `GridError` on all ranks: run the window's microbatches again.
        """
        self.require_intact()
        self._interrupted = self.sums == "fixed"  # Those are converted in place.
        addends = self._totals.microbatches * max(self._shares, self.model.grid.microbatch_ranks)
        try:
            pieces, too_small = self._sums.read_out(self.model.replicas, self._scale, self._totals.weight, addends)
        except ReductionFailure:
            self._interrupted = False
            raise
        except GridError:
            expected = self._expected_weight
            self.clear()
            self.expect(expected)
            raise
        finished = Gradients(pieces, self._totals, self._scale, too_small)
        self.clear()
        return finished

    def finish(self) -> Gradients:
        """Empty the window, and return the gradient of the weighted mean loss. A weight of 0 gives zeros."""
        self.require_intact()
        if not self._totals.microbatches:
            raise InputError("a window of no microbatches has no mean")
        if not self._totals.weight and self._sums is self._fixed:
            self._fixed.forget_peaks()
        sums = self.finish_sums()
        self._sums.normalise(sums.pieces, self._scale, sums.totals.weight)
        return replace(sums, scale=1.0)

    def header(self) -> WindowHeader:
        """A record's totals and placements, without its gradients. `header.join(gradients)` makes a record."""
        replicas = None if self._replica is None else self.model.grid.replicas
        facts = self.model.state.floating, self._totals, self.dtype, self._scale, self._replica
        fixed = self._sums.fixed_point()
        return WindowHeader(*facts, replicas=replicas, fixed=fixed and replace(fixed, shares=self._shares))

    def record(self, device: torch.device | str | None = None) -> WindowRecord:
        """A copy of this rank's window, by default on its own device."""
        return self.view().to(device or self.model.state.home)

    def load(self, record: WindowRecord) -> None:
        """Collective. Replace the window with a record of the same placements, work dtype and scale."""
        with self.model.group.together() as vote:
            self.check_record(record)
            require_same("the record and the window", "the scale", record.header.scale, self._scale)
            present = sum(1 << index for index, name in enumerate(self._sums.names) if name in record.gradients)
            vote.value = f"{record.header.totals}, {record.header.fixed}, present {present:x}"
        vote.agreed("the window to load")
        self.adopt(record)

    def view(self) -> WindowRecord:
        """Like `record`, but its tensors are the live sums."""
        self.require_intact()
        return WindowRecord(self.header(), self._sums.pieces())

    def check_record(self, record: WindowRecord) -> None:
        """Refuse a record that does not fit this rank's window. It does not communicate."""
        record.check()
        record.header.require_fits(self.header())

    def adopt(self, record: WindowRecord) -> None:
        """The last step of `load`, for a record that all ranks have already checked. It takes the record's scale."""
        self.clear()
        self._totals, self._scale, fixed = record.header.totals, record.header.scale, record.header.fixed
        self._sums = self._fixed if fixed else self._float
        self._fixed.forecast = Forecast()  # A record of floating sums has none.
        self._sums.load(self.model.state.without_padding(record.gradients), fixed)
        self._expected_weight, self._shares = (fixed.expected_weight, fixed.shares) if fixed else (0.0, 1)
        if not self._totals.microbatches:
            self.clear()

    def _totals_with(self, additions: Iterable[Totals]) -> Totals:
        totals = sum(additions, self._totals)
        check_window(self.dtype, self._scale, totals)
        return totals
