"""One rank of TRL's DPO on FSDP2, for `python -m benchmarks` and for `make gpu`.

The models, the collator and the loss are `DPOTrainer`'s. Accelerate offers FSDP only on accelerators, so the models
are sharded here, and the loop is the other peers'. With the option `keep`, weights stay all-gathered and gradients are
reduce-scattered once per step. `compile` compiles each layer.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.harness.processes import serve
from benchmarks.harness.work import DPO_BETA, Work
from benchmarks.peers import loop


def main(job: dict[str, Any], options: list[str], data: str | None = None) -> list[dict[str, float]]:
    work, device, keep = Work(**job), loop.take_device(), "keep" in options
    trainer = _trainer(work, device)
    model, mesh = trainer.model.train(), init_device_mesh(device.type, (work.ranks,))
    policy = MixedPrecisionPolicy(param_dtype=work.dtype, reduce_dtype=torch.float32)
    for sharded in (model, trainer.ref_model):
        for layer in sharded.model.layers:
            if "compile" in options:
                layer.forward = loop.compiled(layer.forward, device)
            fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=not keep)
        fully_shard(sharded, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=work.lr, weight_decay=0.0, fused=True)
    pairs = [json.loads(line) for line in Path(data or work.data).read_text().splitlines()]
    batches = [{key: value.to(device) for key, value in trainer.data_collator([pair]).items()} for pair in pairs]

    def gradients(microbatches: list[dict[str, torch.Tensor]]) -> Iterator[torch.Tensor]:
        for number, batch in enumerate(microbatches, 1):
            if keep:
                model.set_requires_gradient_sync(number == len(microbatches))
                model.set_reshard_after_backward(number == len(microbatches))
            loss = trainer.compute_loss(model, batch)
            (loss / len(microbatches)).backward()
            yield loss

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), loop.CLIP)
        optimizer.step()
        optimizer.zero_grad()

    if device.type == "cuda":  # Loading puts both whole models on each GPU, which a careful user would avoid.
        torch.cuda.reset_peak_memory_stats(device)
    targets = sum(len(pair["chosen_ids"]) + len(pair["rejected_ids"]) for pair in pairs)
    return loop.train_on(batches, targets, work, device, gradients, update)


def _trainer(work: Work, device: torch.device) -> Any:
    """The rows are tokenised already, so the tokenizer and the data set that the trainer asks for are placeholders."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "word": 1}, unk_token="word"))
    settings = trl.DPOConfig(
        tempfile.gettempdir(),
        beta=DPO_BETA,
        max_length=work.length,
        use_cpu=device.type == "cpu",
        bf16=False,  # FSDP2's policy sets the precision.
        gradient_checkpointing=False,
        report_to="none",
    )
    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype)
        for dtype in (torch.float32, work.dtype)
    )
    trainer = trl.DPOTrainer(
        model,
        reference.requires_grad_(False).eval(),
        settings,
        train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
    )
    torch.set_num_threads(1)  # Accelerate sets its own count.
    return trainer


if __name__ == "__main__":
    serve(main)
