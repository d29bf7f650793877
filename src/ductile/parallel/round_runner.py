"""Opening and closing a model's rounds, and what carries over from one round to the next."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ductile.errors import InputError
from ductile.layout.shared_inputs import IDLE, Inputs, require_shared
from ductile.nn.projection import without_adapters
from ductile.parallel.buffer_snapshot import BufferSnapshot
from ductile.parallel.calls import Calls
from ductile.parallel.recompute.units import Recomputer
from ductile.parallel.round import Round
from ductile.parallel.sharded_state import ShardedState
from ductile.state.levels import Recompute


class RoundRunner:
    """Runs the rounds of one `ShardedModel`, one at a time. Creating it is collective. It is not public API.

    `forward_pass` opens a round. A round without gradients ends with it; the `Window` ends a round that is trained.
    """

    def __init__(
        self, state: ShardedState, *, recompute: Recompute, prefetch: bool, keep_gathered: bool, exact: bool
    ) -> None:
        self._state, self._prefetch, self.keeps_gathered, self._exact = state, prefetch, keep_gathered, exact
        self.recomputer = Recomputer(recompute, state.groups.all.device)
        self.current: Round | None = None
        """The open round."""
        self._calls = Calls.join(self, type(state.module).__name__, state.groups.all)
        self.weights_are_fixed = False
        """While this is set, no rank changes its pieces, so rounds without gradients also keep what they all-gather."""
        self._adapters_on = True
        self._between_windows = True
        self._buffers_before: BufferSnapshot | None = None

    @contextmanager
    def forward_pass(self, inputs: Inputs) -> Iterator[None]:
        """Collective. Open a round, and all-gather the root unit for the body of the `with` statement."""
        round_ = self.begin(inputs, training=torch.is_grad_enabled())
        self._buffers_before = BufferSnapshot(self._state.saved_buffers()) if self._exact else None
        try:
            refusal = None
            try:
                with self._calls.inside(self):
                    round_.enter(0)
                    yield
                round_.raise_deferred_refusal()
            except InputError as error:
                refusal = error
            round_.finish_forward()
            # Context ranks add up their slices' results after the pass, so they must learn of a refusal now.
            refused = any(self._state.groups.context.gather(bool(refusal))) if inputs.sliced else bool(refusal)
            if refused or not round_.training:
                # In a trained round, the other ranks meet this vote in their next call.
                with self._calls.together() as vote:
                    vote.value = self._adapters_on
                    if refusal:
                        raise refusal
                vote.agreed("whether the adapters are on")  # Owners run experts for the other ranks' tokens too.
        except BaseException:
            self.end()
            raise
        if not round_.training:
            self.end()

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """Collective. Around many rounds without gradients, which then all-gather once under `keep_gathered`."""
        before, self.weights_are_fixed = self.weights_are_fixed, True
        try:
            yield
        finally:
            self.weights_are_fixed = before
            if not before:
                self.drop_kept_weights()

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        before, self._adapters_on = self._adapters_on, False
        try:
            with torch.no_grad(), without_adapters(self._state.module):
                yield
        finally:
            self._adapters_on = before

    def begin(self, inputs: Inputs = IDLE, *, training: bool) -> Round:
        """Collective. Open a round."""
        self._state.require_weights()
        if self.current is not None:
            self._calls.refuse(
                "the model was called twice in one round. Give each call's loss to Window.backward before the next, "
                "and run calls that are not trained first, under torch.no_grad()"
            )
        if training and not self._adapters_on:
            self._calls.refuse("a forward pass with the adapters off cannot be trained")
        self.agree("a forward pass that is trained" if training else "a forward pass without gradients")
        if (grid := self._state.groups.grid).microbatch_ranks > 1:
            with self._calls.together() as vote:
                vote.value = inputs
            require_shared([Inputs(*fields) for fields in vote.values], grid)
        self._buffers_before, replica, keep = None, self._state.groups.replica, training or self.weights_are_fixed
        if self.keeps_gathered and (lasting := [bucket for bucket in self._state.buckets if bucket.outlasts_window]):
            # If one rank wrote to a piece between windows, or its round failed, all ranks must all-gather again.
            stale = self._between_windows and any(bucket.is_stale() for bucket in lasting)
            states = replica.gather([sum(bucket.kept for bucket in lasting), stale])
            if any(state != [states[0][0], False] for state in states):
                self.drop_kept_weights(frozen_too=True)
            self._between_windows &= not keep
        self.current = Round(
            self._state, training=training, prefetch=self._prefetch, keep=self.keeps_gathered, steady=keep
        )
        return self.current

    def end(self) -> None:
        """Close the open round, if there is one."""
        if self.current is not None:
            self.current.close()
            self.recomputer.end_round()
        self.current = None

    def agree(self, call: str) -> None:
        """Collective. Refuse unless all ranks are about to make this call on this model, and not on another."""
        self._calls.agree(self, call)

    def drop_kept_weights(self, *, frozen_too: bool = False) -> None:
        """Forget the weights that `keep_gathered` kept. Every rank must call this before the pieces change."""
        self._between_windows = True
        for bucket in self._state.buckets:
            bucket.forget_rounded()
            if bucket.kept and (frozen_too or not bucket.outlasts_window):
                bucket.kept = False
                if self.current is None:  # An open round still needs the weights, and frees them itself.
                    bucket.release()

    def require_same_buffers(self) -> None:
        """Refuse a forward pass that changed a buffer of an exact model."""
        if self._buffers_before and (name := self._buffers_before.first_changed(self._state.saved_buffers)):
            raise InputError(
                f"the forward pass changed the buffer {name}, which would then depend on the microbatches that "
                "each rank ran. Put its module in eval mode, or shard with exact=False"
            )
