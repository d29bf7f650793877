"""What the ranks of the adapter tests run. It has its own module, so that no rank has to import PEFT."""

import torch

import ductile
from ductile import Lora
from tests.models.reference import ROWS, tensors_of
from tests.support.sharded import whole


def shard_opened(group, folder, lora, quantize=None, **layout):
    opened = ductile.open_model(str(folder), lora=lora, quantize=quantize)
    return ductile.shard(opened.module, group, weights=opened.weights, **layout), opened.files


def run_and_save(group, folder, lora, out, quantize=None, scramble=False, **layout):
    """Saves the adapters, and then their gradients in their place. Returns the loss."""
    model, files = shard_opened(group, folder, lora, quantize, **layout)
    for name in (name for name in model.pieces if scramble and "lora_B" in name):
        model.pieces[name].normal_(std=0.1)
    ductile.save(out / "adapters", model, attachments=files, adapters_only=True)
    window, loss = ductile.Window(model), ductile.CausalLoss(model)
    for first in range(0, len(ROWS), group.world):
        if first + group.rank < len(ROWS):
            ids, labels, weights = tensors_of(ROWS[first + group.rank])
            targets = weights[:, 1:][labels[:, 1:] != -100]
            window.backward(loss(ids, labels, weights), count=len(targets), weight=targets.sum())
        else:
            window.idle()
    mean = window.finish()
    for name, gradient in mean.pieces.items():
        model.pieces[name].copy_(gradient)
    ductile.save(out / "gradients", model, attachments=files, adapters_only=True)
    return mean.totals.mean_loss


def words_of(group, folder):
    model, _ = shard_opened(group, folder, Lora(), "nf4", expert_degree=group.world)
    return {name: tensor for name, tensor in whole(model).items() if tensor.dtype == torch.uint8}
