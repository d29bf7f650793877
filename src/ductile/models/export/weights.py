"""Reading a checkpoint's weights under the names of the plain model, with any adapters merged into them."""

from typing import Any

from torch import Tensor

from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.layout.copy import Fill, copy_from_whole
from ductile.layout.piece import Span
from ductile.models.description import Description
from ductile.models.lora.adapt import Plan
from ductile.models.lora.merge import Merged, base_identity
from ductile.models.open import Origin, base_of, with_weights
from ductile.models.score_head import build_model
from ductile.state.placement import require_same_names


def saved_weights(checkpoint: Checkpoint, otherwise: Fill | None) -> Fill:
    """Reads a tensor from the checkpoint, or from `otherwise` if the checkpoint does not store it."""

    def fill(name: str, span: Span, out: Tensor) -> None:
        if key := next((key for key in (f"weights/{name}", f"buffers/{name}") if key in checkpoint.stored), None):
            checkpoint.read(key, span, out)
        elif otherwise:
            otherwise(name, span, out)
        else:
            raise InputError(f"{checkpoint.folder} lacks {name}, which the model has")

    return fill


def rebuild(description: Description, origin: Origin) -> tuple[Any, Plan]:
    module = build_model(description, origin.dtype, origin.random_seed or 0)
    return module, Plan(module, saved=origin.adaptation)


def merged_weights(checkpoint: Checkpoint, description: Description, origin: Origin, base: str | None) -> Merged:
    module, plan = rebuild(description, origin)
    manifest = checkpoint.manifest
    if manifest.base is None:
        plan.install()
        require_same_names(description.origin, manifest.parameters, dict(module.named_parameters()))
        return Merged(module, plan.changed, saved_weights(checkpoint, None))
    model = base or base_of(origin, checkpoint)
    opened = with_weights(module, description, model, origin.dtype, origin.random_seed, plan, for_export=False)
    require_same_names(description.origin, manifest.parameters, dict(module.named_parameters()))
    manifest.base.require_identity(base_identity(manifest, module, opened.weights))
    buffers = dict(module.named_buffers(remove_duplicate=False))

    def from_base(name: str, span: Span, out: Tensor) -> None:
        if name in buffers:
            copy_from_whole(buffers[name], span, out)
        else:
            opened.weights(name, span, out)

    return Merged(module, plan.changed, saved_weights(checkpoint, from_base))
