"""A peer: one rank of DeepSpeed's ZeRO-3, with fp32 masters.

Gradients are reduced once a step. With the option `keep`, weights also stay gathered.
"""

from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
import transformers

from benchmarks import peer
from benchmarks.common import CUDA, Work, serve


def main(job: dict[str, Any], options: list[str]) -> list[dict[str, float]]:
    work, device = Work(**job), peer.take_device()
    deepspeed.init_distributed("nccl" if CUDA else "gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype).train()
    zero = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": 25_000_000}
    if "keep" in options:  # a parameter below this size stays gathered
        zero["stage3_param_persistence_threshold"] = model.num_parameters()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,  # a call of `step` is an update, so that the clock can tell them apart
        "gradient_clipping": peer.CLIP,
        "bf16": {"enabled": work.precision == "bf16"},
        "zero_optimization": zero,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=work.lr, weight_decay=0.0, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def gradients(microbatches: torch.Tensor) -> Iterator[torch.Tensor]:
        with engine.coalesce_grad_reduction():
            for row in microbatches:
                loss = engine(input_ids=row, labels=row, use_cache=False).loss
                engine.backward(loss / len(microbatches))
                yield loss

    return peer.train(work, device, gradients, engine.step)


if __name__ == "__main__":
    serve(main)
