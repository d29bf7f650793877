"""The forward passes that objectives are made of. None of them holds a microbatch's full logits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ductile.data.microbatch import Microbatch
from ductile.errors import InputError
from ductile.layout.context import TokenSlice
from ductile.layout.shared_inputs import UNKNOWN, Inputs
from ductile.models.context.inputs import sliced_inputs, spare_places
from ductile.models.context.probe import require_sliceable
from ductile.models.forward import evaluating, language_model_pass, logits_at, reset_rotaries
from ductile.models.layers.attention_interface import register, require_mark_seen, upload_positions
from ductile.models.probe import require_packable
from ductile.nn.loss import cross_entropy_sum, log_probabilities
from ductile.objectives.targets import OwnTargets, Targets
from ductile.parallel.context.ranks import Slices
from ductile.parallel.model import ShardedModel
from ductile.transport.device import download_together, upload


class LanguageModel:
    """A sharded transformers model as an objective uses it. Each method is collective, and is one round's forward.

    Context ranks are all given the whole microbatch. Each runs its slice, and all get the results of the whole.
    """

    def __init__(self, sharded: ShardedModel, frozen: "FrozenModel | None" = None) -> None:
        self.sharded, self.device, self._frozen = sharded, sharded.group.device, frozen
        self.module: Any = sharded.module
        self.scale = 1.0
        """The window's loss scale. The fused losses apply it early, so that fp16 gradients do not underflow."""
        self.last_batch: Microbatch | None = None
        reset_rotaries(self.module)
        self._context, self._spare = sharded.state.groups.context, spare_places(self.module)
        if self._context.world > 1:
            require_sliceable(self.module, self._context.world)
            register(self.module)

    @property
    def frozen(self) -> "FrozenModel":
        """The objective's second model. It runs without gradients and without dropout."""
        if self._frozen is None:
            raise InputError("this objective has no frozen model. Set its `frozen` attribute to a ductile.Frozen")
        return self._frozen

    def log_probabilities(self, batch: Microbatch) -> Tensor:
        """Return each target's log-probability, in fp32 and in the shape of `batch.labels`. Other tokens get 0."""
        with self.own_targets(batch) as targets:
            logs = log_probabilities(targets.logits, targets.labels)
        in_place = logs.new_zeros(batch.labels.numel()).index_copy(0, targets.places + 1, logs)
        return targets.total(in_place).view(batch.labels.shape)

    def cross_entropy(self, batch: Microbatch) -> tuple[Tensor, Tensor]:
        """Return the weighted sums of the targets' cross-entropies and of their top-1 hits.

        It takes one matmul of the head less than `log_probabilities` does.
        """
        with self.own_targets(batch) as targets:
            loss, hits = cross_entropy_sum(targets.logits, targets.labels, targets.weights, self.scale)
        return targets.total(loss), targets.total((targets.weights * hits).sum())

    def scores(self, batch: Microbatch) -> Tensor:
        """Return the score head's outputs at each sequence's last token, as [sequences, outputs] in fp32."""
        if not hasattr(self.module, "score"):
            raise InputError("this model has no score head. Set the objective's `scores` attribute")
        padding = self.module.config.get_text_config().pad_token_id
        ids = batch.input_ids.where(batch.tokens, padding)
        with (
            self._running(batch, ids, None, padding) as (inputs, slices),
            self.sharded.forward_pass(self._shared(ids)),
        ):
            scores = self.module(**inputs, use_cache=False, return_dict=True).logits.float()
        if slices is None:
            return scores
        # Each rank has scored the last token of its slice, so one of them has scored the row's.
        last = (torch.arange(ids.shape[1], device=ids.device) * (ids != padding)).argmax(dim=1)
        places = last // slices.mine.size * len(ids) + torch.arange(len(ids), device=ids.device)
        return slices.gather(scores).flatten(0, 1).index_select(0, upload(places, self.device))

    @contextmanager
    def targets(self, batch: Microbatch) -> Iterator[Targets]:
        """Run the model up to its head. The logits can be computed only inside the block.

        Every context rank gets all the targets, and so repeats the others' work on them. `own_targets` avoids that.
        """
        with self.own_targets(batch) as targets:
            yield targets.of_all_ranks(batch)

    @contextmanager
    def own_targets(self, batch: Microbatch) -> Iterator[OwnTargets]:
        """Like `targets`, but a context rank gets only those that its slice predicts. `total` adds up their losses."""
        with self._running(batch, batch.input_ids, batch.positions) as (inputs, slices):
            places, own_places = OwnTargets.places_in(batch, slices)
            labels, weights = (values.flatten()[places + 1] for values in (batch.labels, batch.weights))
            labels, weights = upload(labels.long(), self.device), upload(weights.float(), self.device)
            places = upload(places, self.device)
            own_places = upload(own_places, self.device) if slices else places
            shared = self._shared(batch.input_ids, batch.labels, batch.weights, batch.positions)
            with language_model_pass(self.sharded, shared=shared, **inputs, use_cache=False) as output:
                if slices and batch.positions is not None:
                    require_packable(self.module)
                logits = logits_at(output.logits, inputs["input_ids"].shape, own_places)
                yield OwnTargets(logits, labels, weights, places, slices)

    @contextmanager
    def _running(
        self, batch: Microbatch, ids: Tensor, positions: Tensor | None, padding: int | None = None
    ) -> Iterator[tuple[dict[str, Tensor], Slices | None]]:
        """Around one forward pass. Yields the model's arguments, and the slices if context ranks share the rows."""
        reset_rotaries(self.module)
        self.last_batch = batch
        with self._mode():
            if self._context.world == 1:
                # No mask is needed: padding comes last, and no position sees a later one. With a mask or a cache,
                # transformers would also stop telling documents apart by their positions.
                packed = {} if positions is None else {"position_ids": upload_positions(positions, self.device)}
                yield {"input_ids": upload(ids, self.device), **packed}, None
                return
            slices = Slices(
                self._context, TokenSlice(ids.shape[1], self._context.rank, self._context.world, self._spare)
            )
            inputs = sliced_inputs(slices, ids, positions, padding, exact=self.sharded.exact)
            with slices.own_randomness(self.module):
                yield inputs, slices
            require_mark_seen(inputs["attention_mask"])

    def _shared(self, *tensors: Tensor | None) -> Inputs:
        if self.sharded.grid.microbatch_ranks == 1:
            return UNKNOWN
        return Inputs.of_tokens(*download_together(*tensors), sliced=self._context.world > 1)

    def _mode(self) -> AbstractContextManager[None]:
        return nullcontext()


class FrozenModel(LanguageModel):
    """A model that is not trained; or, with `adapters_off`, the base of one that is trained with LoRA."""

    def __init__(self, sharded: ShardedModel, *, adapters_off: bool = False) -> None:
        super().__init__(sharded)
        self._adapters_off = adapters_off

    def detached_targets(self, batch: Microbatch) -> Targets:
        """Return `targets` with a copy of the head, so that the logits can be computed during another model's pass."""
        with self.targets(batch) as targets:
            return replace(targets, logits=targets.logits.copy())

    def idle(self) -> None:
        """Take part in the other ranks' pass without a microbatch."""
        with self._mode():
            self.sharded.idle()

    @contextmanager
    def _mode(self) -> Iterator[None]:
        with self.sharded.adapters_off() if self._adapters_off else torch.no_grad(), evaluating(self.module):
            yield
