"""The forward passes that objectives are made of. None of them holds a microbatch's full logits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ductile.data.microbatch import Microbatch
from ductile.errors import InputError
from ductile.models.forward import evaluating, language_model_pass, logits_at, reset_rotaries
from ductile.models.layers.attention_interface import upload_positions
from ductile.nn.loss import Logits, cross_entropy_sum, log_probabilities
from ductile.parallel.model import ShardedModel
from ductile.transport.device import upload


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens of a microbatch that are predicted, in its order. The tensors are on the model's device."""

    logits: Logits
    labels: Tensor
    weights: Tensor
    places: Tensor  # of the token before each, in the flattened microbatch


class LanguageModel:
    """A sharded transformers model as an objective uses it. Each method is collective, and is one round's forward."""

    def __init__(self, sharded: ShardedModel, frozen: "FrozenModel | None" = None) -> None:
        self.sharded, self.device, self._frozen = sharded, sharded.group.device, frozen
        self.module: Any = sharded.module
        self.scale = 1.0
        """The window's loss scale. The fused losses apply it early, so that fp16 gradients do not underflow."""
        self.last_batch: Microbatch | None = None
        reset_rotaries(self.module)

    @property
    def frozen(self) -> "FrozenModel":
        """The objective's second model. It runs without gradients and without dropout."""
        if self._frozen is None:
            raise InputError("this objective has no frozen model. Set its `frozen` attribute to a ductile.Frozen")
        return self._frozen

    def log_probabilities(self, batch: Microbatch) -> Tensor:
        """Return each target's log-probability, in fp32 and in the shape of `batch.labels`. Other tokens get 0."""
        with self.targets(batch) as targets:
            logs = log_probabilities(targets.logits, targets.labels)
        return logs.new_zeros(batch.labels.numel()).index_copy(0, targets.places + 1, logs).view(batch.labels.shape)

    def cross_entropy(self, batch: Microbatch) -> tuple[Tensor, Tensor]:
        """Return the weighted sums of the targets' cross-entropies and of their top-1 hits.

        It takes one matmul of the head less than `log_probabilities` does.
        """
        with self.targets(batch) as targets:
            loss, hits = cross_entropy_sum(targets.logits, targets.labels, targets.weights, self.scale)
        return loss, (targets.weights * hits).sum()

    def scores(self, batch: Microbatch) -> Tensor:
        """Return the score head's outputs at each sequence's last token, as [sequences, outputs] in fp32."""
        if not hasattr(self.module, "score"):
            raise InputError("this model has no score head. Set the objective's `scores` attribute")
        ids = batch.input_ids.where(batch.tokens, self.module.config.get_text_config().pad_token_id)
        with self._running(batch):
            return self.sharded(input_ids=upload(ids, self.device), use_cache=False, return_dict=True).logits.float()

    @contextmanager
    def targets(self, batch: Microbatch) -> Iterator[Targets]:
        """Run the model up to its head. The logits can be computed only inside the block."""
        rows, before = batch.targets[:, 1:].nonzero(as_tuple=True)
        places = upload(rows * batch.input_ids.shape[1] + before, self.device)
        labels = upload(batch.labels[rows, before + 1].long(), self.device)
        weights = upload(batch.weights[rows, before + 1].float(), self.device)
        packed = {} if batch.positions is None else {"position_ids": upload_positions(batch.positions, self.device)}
        # No mask is needed: padding comes last, and no position sees a later one. With a mask or a cache,
        # transformers would also stop telling documents apart by their positions.
        ids = upload(batch.input_ids, self.device)
        with self._running(batch), language_model_pass(self.sharded, ids, use_cache=False, **packed) as output:
            yield Targets(logits_at(output.logits, ids.shape, places), labels, weights, places)

    def _running(self, batch: Microbatch) -> AbstractContextManager[None]:
        reset_rotaries(self.module)
        self.last_batch = batch
        return self._mode()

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
