"""Writing a checkpoint's adapters as a PEFT adapter for the published model."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ductile.checkpoint.reader import Checkpoint, Progress
from ductile.errors import InputError
from ductile.files.header import Spec
from ductile.files.location import Location
from ductile.models.description import Description, find_model
from ductile.models.export.peft_names import PeftNames
from ductile.models.export.shards import write_shards
from ductile.models.export.weights import rebuild
from ductile.models.lora.adaptation import install, new_parameters
from ductile.models.lora.peft_export import peft_config, peft_targets
from ductile.models.lora.peft_import import PEFT_PREFIX, PEFT_WEIGHTS
from ductile.models.open import Origin
from ductile.models.score_head import SCORE_MODULE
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
    install(module, {matrix: new_parameters(matrix) for matrix in plan.changed})
    require_same_names(description.origin, checkpoint.manifest.parameters, dict(module.named_parameters()))
    adapters, head = dict(adapters_of(module)), trained_in_full(module)
    for name in (name for name, entry in checkpoint.manifest.parameters.items() if entry.trainable):
        if name not in adapters and name not in head:
            raise InputError(f"{name} was trained and is no adapter, so only a merged export has the whole result")
    targets = peft_targets(plan.changed)
    specs = {spec.name: (spec, target) for target in targets for spec in target.specs(dtype)}

    whole = [Spec(PEFT_PREFIX + name, dtype, tuple(module.get_parameter(name).shape)) for name in head]

    def values(key: str) -> list[Tensor]:
        if key not in specs:
            return [checkpoint.tensor(f"weights/{key.removeprefix(PEFT_PREFIX)}")]
        return [specs[key][1].value(key, lambda name: checkpoint.tensor(f"weights/{name}"))]

    names = PeftNames.of(module, description) if published else PeftNames()
    own = {names.key(spec.name): spec for spec in (*(spec for spec, _ in specs.values()), *whole)}
    shard = [replace(spec, name=key) for key, spec in own.items()]
    write_shards(folder, {PEFT_WEIGHTS: shard}, lambda key: values(own[key].name), progress)
    return names.config(peft_config(targets, base or origin.model, SCORE_MODULE if head else None))
