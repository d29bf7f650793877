"""One round's forward pass of a sharded transformers model, which leaves its logits uncomputed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ductile.errors import InputError
from ductile.internals import own_buffers
from ductile.layout.shared_inputs import UNKNOWN, Inputs
from ductile.models.deferred import DeferredLogits, deferring
from ductile.models.probe import require_packable
from ductile.nn.loss import Logits, Offsets
from ductile.parallel.model import ShardedModel

_ROTARIES = "_ductile_rotaries"


@contextmanager
def language_model_pass(
    model: ShardedModel, input_ids: Tensor, *, shared: Inputs = UNKNOWN, **inputs: Any
) -> Iterator[Any]:
    """Collective. Run the model and yield its output. The head's weights stay gathered inside the block.

    Positions without a mask mark packed documents, and a model that cannot keep those apart is refused.
    Ranks that share a microbatch first compare `shared`.
    """
    module: Any = model.module
    if (head := module.get_output_embeddings()) is None and hasattr(module, "score"):
        raise InputError("this model has a score head, so it predicts no tokens")
    with model.forward_pass(shared):
        if "position_ids" in inputs and "attention_mask" not in inputs:
            require_packable(module)
        with deferring(head):
            output = module(input_ids=input_ids, return_dict=True, **inputs)
        yield output


def logits_at(logits: Tensor, shape: tuple[int, ...], places: Tensor) -> Logits:
    """Select from the logits of a [sequences, length] input. `places` index its flattened tokens."""
    if isinstance(logits, DeferredLogits):
        if logits.value is None and logits.shape[:-1] == shape:
            head = logits.head
            transform = head.transform if head.operations else None
            offsets = Offsets(head.offsets.tokens, _at(head.offsets.values, places)) if head.offsets else None
            selected = Logits(_at(head.hidden, places), head.weight, head.bias, transform, offsets)
            return selected.split_over(head.vocabulary) if head.vocabulary else selected
        logits = logits.computed()
    return Logits(_at(logits[:, -shape[1] :], places))


def reset_rotaries(module: nn.Module) -> None:
    """Keeps the bits: dynamic RoPE remembers the longest row that this rank has seen.

    The first call notes the state that later ones restore.
    """
    if _ROTARIES not in vars(module):
        vars(module)[_ROTARIES] = [
            (member, {k: v for k, v in vars(member).items() if type(v) in (int, float)}, {**own_buffers(member)})
            for member in module.modules()
            if _cached_lengths(member)
        ]
    for member, numbers, buffers in vars(module)[_ROTARIES]:
        for key in _cached_lengths(member):
            nn.Module.__delattr__(member, key)
        vars(member).update(numbers)
        own_buffers(member).update(buffers)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode, and afterwards give each submodule the mode that it had."""
    modes = {member: member.training for member in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for member, training in modes.items():
            member.training = training


def _cached_lengths(member: nn.Module) -> list[str]:
    return [key for key in vars(member) if key.endswith("max_seq_len_cached")]


def _at(values: Tensor, places: Tensor) -> Tensor:
    # Keeps the bits: on several threads, the backward of values[places] adds in an order that varies.
    return values.flatten(0, 1).index_select(0, places)
