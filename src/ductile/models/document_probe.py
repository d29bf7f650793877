"""Whether a transformers model keeps the documents of a packed row apart."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.internals import own_parameters, tree_leaves
from ductile.models.build import build_on_meta
from ductile.models.limits import _made_up, _Reached, position_limit
from ductile.parallel.unit import default_units

# Compressed attention sees nothing of a document until a whole block of it has passed, and blocks are up to 128 long.
_FIRST, _SECOND = 131, 9

_verdicts: weakref.WeakKeyDictionary[nn.Module, bool | None] = weakref.WeakKeyDictionary()


def require_packable(model: Any) -> None:
    if model not in _verdicts:
        _verdicts[model] = keeps_documents_apart(model)
    if not _verdicts[model]:
        cause = "cannot be shown to keep documents apart" if _verdicts[model] is None else "lets one change the next"
        raise InputError(f"documents cannot be packed: this {model.config.model_type} model {cause}. Leave packing off")


def keeps_documents_apart(original: Any) -> bool | None:
    """Whether a document gives the same after another as alone. None if the model cannot run here, on the CPU.

    Positions that start again are enough for plain attention, but not for recurrences, convolutions or compressed
    attention, and no config field says which a model has. So a copy runs each kind of its layers on made-up weights.
    """
    with suppress(Exception), probing():
        model = made_up_copy(type(original), original.config)
        ids, positions = packed_sample(model)
        alone = output_of(model, input_ids=ids[:, -_SECOND:])
        packed = output_of(model, input_ids=ids, position_ids=positions)
        change = (packed[tuple(slice(-size, None) for size in alone.shape)] - alone).norm() / alone.norm()
        return bool(change < 1e-4) if change.isfinite() else None  # rounding gives 1e-6, and a leak about 1
    return None


@contextmanager
def probing() -> Iterator[None]:
    """For running a made-up copy on the CPU in fp32, whatever the caller's default device and autocast are."""
    # Keeps the bits: this may run inside a microbatch, whose dropout must not depend on whether it did.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        yield


def made_up_copy(architecture: Any, config: Any) -> Any:
    """On the CPU, in next to no memory. Run it by `output_of`, which stops once each kind of its layers has run."""
    model = build_on_meta(config, torch.float32, architecture=architecture).eval()
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            own_parameters(module)[name] = nn.Parameter(_made_up(parameter, generator), requires_grad=False)
    _last_new_kind(model).register_forward_hook(_stop)
    return model


def packed_sample(model: Any) -> tuple[Tensor, Tensor]:
    """The ids and the positions of a row with a long document and a short one."""
    first = min(_FIRST, (position_limit(model) or _FIRST + _SECOND) - _SECOND)
    ids = torch.arange(3, 3 + first + _SECOND)[None] % model.config.get_text_config().vocab_size
    return ids, torch.cat([torch.arange(first), torch.arange(_SECOND)])[None]


def _last_new_kind(model: Any) -> nn.Module:
    kinds: dict[object, nn.Module] = {}
    named = getattr(model.config.get_text_config(), "layer_types", None) or ()
    for index, layer in enumerate(default_units(model)):
        shapes = tuple((name, parameter.shape) for name, parameter in layer.named_parameters())
        kinds.setdefault((shapes, tuple(named[index : index + 1])), layer)
    return [*kinds.values()][-1]


def _stop(module: nn.Module, inputs: Any, output: Any) -> None:
    raise _Reached(next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)))


def output_of(model: Any, **inputs: Tensor) -> Tensor:
    try:
        return model(**inputs, use_cache=False, return_dict=True).logits
    except _Reached as reached:
        return reached.args[0]
