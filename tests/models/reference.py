import safetensors.torch
import torch

import ductile
from tests.support import tiny
from tests.support.sharded import whole

ROWS = tiny.random_rows(5)


def tensors_of(row):
    ids = torch.tensor([row["input_ids"]])
    labels = torch.tensor([row.get("labels", row["input_ids"])])
    return ids, labels, torch.tensor([row.get("token_weights", [row.get("weight", 1.0)] * ids.shape[1])])


def gradients(group, folder, rows=ROWS, saving_to=None, dtype=torch.float32, random_seed=None, **options):
    opened = ductile.open_model(str(folder), dtype, random_seed=random_seed)
    assert all(parameter.is_meta for parameter in opened.module.parameters())
    model = ductile.shard(opened.module, group, weights=opened.weights, storage_dtype=torch.float32, **options)
    window, loss = ductile.Window(model), ductile.CausalLoss(model)
    for first in range(0, len(rows), group.world):
        if first + group.rank < len(rows):
            ids, labels, weights = tensors_of(rows[first + group.rank])
            targets = weights[:, 1:][labels[:, 1:] != -100]
            window.backward(loss(ids, labels, weights), count=len(targets), weight=targets.sum())
        else:
            window.idle()
    if saving_to:
        ductile.save(saving_to, model, attachments=opened.files)
    mean = window.finish()
    return mean.totals.mean_loss, whole(model, mean.pieces)


def files_in(folder):
    return {key: t for path in folder.glob("*.safetensors") for key, t in safetensors.torch.load_file(path).items()}
