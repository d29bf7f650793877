"""Writing a checkpoint's adapters as a PEFT adapter for the published model."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import torch

from ductile.checkpoint.reader import Checkpoint, Progress
from ductile.errors import InputError
from ductile.files.location import Location
from ductile.models.description import Description, find_model
from ductile.models.export.peft_names import PeftNames
from ductile.models.export.shards import write_shards
from ductile.models.export.weights import merged_weights, rebuild, saved_weights
from ductile.models.lora.peft_export import PeftAdapter
from ductile.models.lora.peft_import import PEFT_WEIGHTS
from ductile.models.open import Origin
from ductile.nn.projection import adapters_of, trained_in_full
from ductile.state.placement import require_same_names


def write_adapter(
    folder: Location,
    checkpoint: Checkpoint,
    description: Description,
    origin: Origin,
    base: str | None,
    dtype: torch.dtype,
    progress: Progress,
    *,
    published: bool,
) -> bytes:
    """Write the adapter's weights, and return the contents of its config file."""
    if origin.random_seed is not None:
        raise InputError("the adapters' base was drawn at random, and is in no folder. Export with --merge")
    if base and (local := Path(base).expanduser()).is_dir():
        base = str(local.absolute())
    elif base:
        find_model(base)
    module, plan = rebuild(description, origin)
    plan.install()
    require_same_names(description.origin, checkpoint.manifest.parameters, dict(module.named_parameters()))
    adapters, whole = dict(adapters_of(module)), trained_in_full(module)
    for name in (name for name, entry in checkpoint.manifest.parameters.items() if entry.trainable):
        if name not in adapters and name not in whole:
            raise InputError(f"{name} was trained and is no adapter, so only a merged export has the whole result")
    # Most adapters need nothing of the base, so it is opened only if one does.
    open_base = functools.cache(lambda: merged_weights(checkpoint, description, origin, base).unmerged)
    adapter = PeftAdapter(module, plan, saved_weights(checkpoint, lambda *asked: open_base()(*asked)))
    names = PeftNames.of(module, description) if published else PeftNames()
    own = {names.key(spec.name): spec for spec in adapter.specs(dtype)}
    shard = [replace(spec, name=key) for key, spec in own.items()]
    write_shards(folder, {PEFT_WEIGHTS: shard}, lambda key: adapter.values(own[key].name), progress)
    return names.config(json.dumps(adapter.config(base or origin.model)).encode())
