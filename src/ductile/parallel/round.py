"""One round: the single schedule of collectives that every rank follows.

With the root as unit 0 and the other units numbered in the order that they run, the schedule is

    forward     all-gather 0, all-gather 1, ... all-gather n
    backward    exchange n, all-gather n - 1, exchange n - 1, ... all-gather 1, exchange 1, exchange 0

where an exchange sends a unit's gradients to the ranks that hold their sums. Each all-gather starts one step early, and
each exchange finishes one step late. A rank advances through the schedule as far as its own computation needs. It also
takes part in the steps of the units that it skips, and an idle rank does nothing else. Ranks may therefore use
different parameters, or none, and still never mistake one collective for another.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.parallel.buckets.bucket import Bucket
from ductile.parallel.sharded_state import ShardedState
from ductile.parallel.sums import Accumulator
from ductile.transport.group import Pending


class _Enter(torch.autograd.Function):
    """Hands a unit its weights, and in backward receives all their gradients at once.

    Autograd runs a thread's nodes in the reverse of their creation. So this node runs after all of its unit's nodes and
    before any of the unit before. A dummy tensor, the token, chains these nodes, so that each runs even if its
    unit got no gradient.
    """

    @staticmethod
    def forward(ctx: Any, token: Tensor, round_: "Round", index: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.round, ctx.index = round_, index
        return token.clone(), *(weight.detach() for weight in round_.units[index].trainable.values())

    @staticmethod
    def backward(ctx: Any, token: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor, None, None]:
        if token is None:
            raise InputError("a sharded model's backward runs only through Window.backward, and cannot be reentrant")
        ctx.round.leave(ctx.index, gradients)
        return token, None, None


class Round:
    """One rank's position in the schedule."""

    def __init__(self, state: ShardedState, *, training: bool, prefetch: bool, keep: bool, steady: bool) -> None:
        """`steady` says that no piece changes before the next `drop_kept_weights`. Only then are weights kept."""
        self.units = units = state.units
        self.training = training
        self.token = torch.zeros((), device=state.groups.replica.device, requires_grad=training)
        self._prefetch, self._keep, self._steady, self._link = prefetch, keep and steady, steady, state.link
        self._at = -1  # the unit that the schedule has reached
        self._tracked: dict[int, dict[str, Tensor]] = {}  # the weights that autograd tracks, by unit that ran here
        self._gathers: dict[int, dict[Bucket, Pending]] = {}
        self._accumulator: Accumulator | None = None
        self._dispatches = [unit.dispatch for unit in units if unit.dispatch]
        for dispatch in self._dispatches:
            dispatch.reset(training=training, shared=state.groups.grid.microbatch_ranks > 1)

    def enter(self, index: int) -> None:
        """Advance the schedule to a unit that this rank is about to run, and install its weights."""
        unit = self.units[index]
        if index == self._at and index in self._tracked:
            return  # The unit was called twice in a row, or is being recomputed during its own backward.
        if index <= self._at or self._accumulator:
            raise InputError(
                f"the unit {unit.name} ran after {self.units[self._at].name}. Units must run in the order that they "
                "are listed in; leave a module that runs at several points out of `units`"
            )
        self._forward_to(index, wanted=True)
        tracked = {}
        if self.training:
            with torch.enable_grad():
                self.token, *weights = _Enter.apply(self.token, self, index)
            tracked = dict(zip(unit.trainable, weights, strict=True))
            for bucket in (bucket for bucket in unit.buckets if bucket.trainable and not bucket.of_experts):
                bucket.transport.offer_gradient_buffers([tracked[placement.name] for placement in bucket.placements])
        self._tracked[index] = tracked
        unit.install(tracked)

    def finish_forward(self) -> None:
        """Take part in the rest of the forward schedule."""
        self._forward_to(len(self.units) - 1, wanted=False)
        self._serve_experts()

    def require_valid_choices(self) -> None:
        """Refuse a router that chose no valid expert. It may sync once a layer, so call it only for a NaN loss."""
        for dispatch in self._dispatches:
            dispatch.require_valid_choices()

    def raise_deferred_refusal(self) -> None:
        """After the forward pass, refuse an invalid choice that had to wait for the other ranks of the microbatch."""
        if any(dispatch.refused for dispatch in self._dispatches):
            self.require_valid_choices()

    def backward(self, loss: Tensor | None, scale: float, accumulator: Accumulator) -> None:
        """Run the backward half of the schedule. An idle rank has no `loss`."""
        self._accumulator = accumulator
        for dispatch in self._dispatches:
            dispatch.begin_backward(accumulator)
        accumulator.sums.expect_experts(below=len(self.units))
        self._start_gather(self._at - 1, backward=True)
        if loss is None:
            self._tracked.clear()
        self._skip_back()
        if loss is not None:
            # One thread, so that the order of nodes that _Enter relies on also holds across devices.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.backward([loss, self.token], [torch.full_like(loss, scale), torch.ones_like(self.token)])
        accumulator.finish()

    def leave(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        """Exchange the gradients of a unit whose backward has finished on this rank."""
        assert index == self._at
        named = dict(zip(self.units[index].trainable, gradients, strict=True))
        self._step_back({name: gradient for name, gradient in named.items() if gradient is not None})
        self._skip_back()

    def close(self) -> None:
        """Free the gathered weights and the autograd graph."""
        for unit in self.units:
            unit.release()
        for dispatch in self._dispatches:
            dispatch.reset(training=False)
        self._tracked.clear()
        self.token = self.token.detach()  # The graph refers to this round, which would make a cycle.

    def _forward_to(self, index: int, *, wanted: bool) -> None:
        while self._at < index:
            if self._at > 0:
                self._serve_experts()
                self.units[self._at].release()
            self._at += 1
            self._gather(self._at, wanted=wanted and self._at == index, backward=False)

    def _serve_experts(self) -> None:
        if dispatch := self.units[self._at].dispatch:
            dispatch.finish_forward()

    def _skip_back(self) -> None:
        """Take part in the backward steps of units that this rank did not run."""
        while self._at >= 0 and self._at not in self._tracked:
            self._step_back({})

    def _step_back(self, gradients: dict[str, Tensor]) -> None:
        """Start the current unit's gradient exchange, and all-gather the unit before it."""
        unit, accumulator = self.units[self._at], self._accumulator
        assert accumulator
        if unit.dispatch:
            unit.dispatch.finish_backward()
        unit.release()
        accumulator.finish()
        accumulator.reached.update(gradients)
        for bucket in unit.buckets:
            if bucket.trainable and not bucket.of_experts:
                accumulator.exchange(bucket, [gradients.get(p.name) for p in bucket.placements])
        self._at -= 1
        if self._at > 0:
            self._gather(self._at, wanted=self._at in self._tracked, backward=True)
            if self._at in self._tracked:
                self.units[self._at].install(self._tracked[self._at])

    def _start_gather(self, index: int, *, backward: bool) -> None:
        """Prefetch a unit's weights. Backward never needs the root's, which stay gathered."""
        wanted = range(1 if backward else 0, len(self.units)) if self._prefetch else ()
        if index in wanted:
            self._gathers[index] = self._start(index)
        if self._link and (later := index - 1 if backward else index + 1) in wanted:
            for bucket in self._not_kept(later):
                bucket.fetch_ahead(steady=self._steady)

    def _not_kept(self, index: int) -> list[Bucket]:
        return [bucket for bucket in self.units[index].buckets if not bucket.kept]

    def _start(self, index: int) -> dict[Bucket, Pending]:
        for bucket in (buckets := self._not_kept(index)):
            bucket.fetch(steady=self._steady)
        return {bucket: bucket.start_gather() for bucket in buckets}

    def _gather(self, index: int, *, wanted: bool, backward: bool) -> None:
        gathers = self._gathers.pop(index, None) or self._start(index)
        if self._link and not index:
            self._link.retire()  # The last round's sums have left while the root's weights came.
        for bucket, pending in gathers.items():
            gathered = pending.wait()
            if wanted or self._keep or bucket.of_experts:  # Later rounds or other ranks' tokens may need them.
                bucket.fill(gathered)
                if self._keep:
                    bucket.keep()
            else:
                bucket.discard(gathered)
        self._start_gather(index - 1 if backward else index + 1, backward=backward)
