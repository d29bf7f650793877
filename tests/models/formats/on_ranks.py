"""What the ranks of the format tests run."""

import torch

import ductile
from ductile.nn.projection import projections_of
from tests.support.sharded import whole


def loaded(group, folder, dtype=torch.float32, lora=None, **layout):
    """Every parameter of the sharded model, whole."""
    opened = ductile.open_model(str(folder), dtype, lora=lora)
    return whole(ductile.shard(opened.module, group, weights=opened.weights, **layout))


def frozen_base(group, folder, **layout):
    """The base under LoRA: each parameter as it is held, and each quantised weight as a matmul would decode it."""
    opened = ductile.open_model(str(folder), lora=ductile.Lora())
    held, decoded = whole(ductile.shard(opened.module, group, weights=opened.weights, **layout)), {}
    for path, module in opened.module.named_modules():
        for name, projection in projections_of(module).items():
            if projection.packing:
                words = {part: held[f"{path}.{part}"].to(group.device) for part in projection.words.values()}
                matrix = projection.matrix(words, torch.float32).cpu()
                decoded[f"{path}.{name}"] = (matrix.mT if projection.transposed else matrix).contiguous()
    return held, decoded
