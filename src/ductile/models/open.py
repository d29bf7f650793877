"""Opening a transformers model from a folder or a Hub name, ready for `shard`."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ductile.checkpoint.manifest import MANIFEST
from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.hub.address import Address, is_hub_name
from ductile.hub.snapshot import last_cached
from ductile.layout.copy import Fill
from ductile.models.build import build_on_meta, initial_weights
from ductile.models.description import Description, find_model, find_weights, lasting_name
from ductile.models.formats.pretrained import PretrainedWeights
from ductile.models.formats.schemes import scheme_of
from ductile.models.formats.stored import require_decodable
from ductile.models.lora.adapt import Plan
from ductile.models.lora.adaptation import Adaptation, Lora, Quantize
from ductile.models.lora.peft_import import PEFT_CONFIG
from ductile.models.probe import require_causal
from ductile.models.source.record import record_source
from ductile.models.tokens.new_rows import WithNewRows, as_stored
from ductile.models.tokens.vocabulary import NewTokens
from ductile.state.schema import DType, from_json, to_json

ADAPTATION = "adaptation.json"


@dataclass(frozen=True, eq=False)
class OpenModel:
    module: Any  # the model, with its parameters on the meta device
    weights: Fill  # the `weights` argument of `shard`
    files: Mapping[str, bytes]  # the config and tokenizer files, which `export` needs as attachments of a checkpoint
    unread: tuple[str, ...] = ()  # the stored tensors that the model has no use for
    notices: tuple[str, ...] = ()  # warnings about what the model's folder holds but is not used


@dataclass(frozen=True)
class Origin:
    """The base model of an adapted model, and what was done to it. Checkpoints carry this as `adaptation.json`."""

    model: str  # an absolute path, or `owner/name@commit`
    dtype: DType
    random_seed: int | None
    adaptation: Adaptation

    @staticmethod
    def of(description: Description) -> "Origin | None":
        try:
            data = description.files.get(ADAPTATION)
            return None if data is None else from_json(Origin, json.loads(data))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the {ADAPTATION} of {description.origin} cannot be used: {error}") from None


def guess_base(address: Address, checkpoint: Checkpoint) -> str | None:
    """Return the likely commit of a LoRA run's base, if the checkpoint records none. The base's hash then checks it."""
    manifest = checkpoint.folder / MANIFEST
    return last_cached(address, manifest.stat().st_mtime if isinstance(manifest, Path) else math.inf)


def base_of(origin: Origin, checkpoint: Checkpoint) -> str:
    """Return the name by which to find a LoRA run's base."""
    address = Address.parse(origin.model)
    if address.revision or not is_hub_name(origin.model):
        return origin.model
    return str(address.at(guess_base(address, checkpoint)))


def open_model(
    model: str,
    dtype: torch.dtype = torch.float32,
    *,
    random_seed: int | None = None,
    lora: Lora | Sequence[Lora] | None = None,
    quantize: Quantize = None,
    seed: int = 0,
) -> OpenModel:
    """A causal language model from a folder or a Hub `name@revision`, to compute in `dtype`. No weights are read yet.

    With `random_seed`, the weights are random, with the distributions of its own initialiser. `lora`, `quantize` and
    `seed` are as for `adapt`. A model that was published in NF4 or AWQ stays quantised. One in FP8, MXFP4 or INT4
    stays so with `lora` or `quantize`, and is otherwise decoded. Stored tensors that the model does not read are
    logged, and listed as `unread`.
    """
    folder = find_model(model)
    description = Description.read(model, folder)
    module = build_on_meta(description.config(), dtype, random_seed or 0)
    always_packed = random_seed is None and scheme_of(description.quantization()).needs_lora
    plan = Plan(module, lora, quantize) if lora or quantize or always_packed else None
    opened = with_weights(module, description, model, dtype, random_seed, plan, seed, folder)
    for line in opened.notices:
        logging.getLogger("ductile").warning("%s", line)
    return opened


def with_weights(
    module: Any,
    description: Description,
    model: str,
    dtype: torch.dtype,
    random_seed: int | None,
    plan: Plan | None,
    seed: int = 0,
    folder: Path | None = None,
    *,
    for_export: bool = True,
) -> OpenModel:
    """Find the weights of a built model, downloading them if needed, and add the plan's adapters and quantisation.

    `for_export` also reads the companion files, and adds the record of the published model to the result's files.
    """
    require_causal(module)
    unread: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    if random_seed is not None:
        weights = initial_weights(module, random_seed)
        if folder:
            description = record_source(model, folder, None).attached_to(description)
    else:
        folder = folder or find_model(model)
        # On a resume `description` comes from the checkpoint, but only the base's own config says how it is quantised.
        base = Description.read(model, folder)
        require_decodable(base, folder, trained=plan is None)
        with as_stored(module, new := NewTokens.of(description)):
            published = PretrainedWeights(module, find_weights(model, folder), model, base.quantization())
        published.load_buffers(module)
        weights = WithNewRows(module, new, published) if new and new.ids else published
        unread, notices = published.unread, tuple(published.notices)
        if for_export:
            description = record_source(model, folder, published.stored, unread).attached_to(description)
        if (folder / PEFT_CONFIG).is_file():  # transformers would load this adapter with the model
            notices += (f"The model {model} also holds a PEFT adapter, which is used only if lora.adapter names it.",)
    if plan is None:
        return OpenModel(module, weights, description.files, unread, notices)
    adapted = plan.apply(weights, seed)
    origin = Origin(lasting_name(model, folder), dtype, random_seed, plan.adaptation)
    files = {**description.files, ADAPTATION: json.dumps(to_json(origin)).encode()}
    return OpenModel(module, adapted, files, unread, notices)
