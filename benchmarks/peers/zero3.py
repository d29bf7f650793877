"""One rank of DeepSpeed's ZeRO-3, with fp32 master weights.

Gradients are reduced once per step. With the option `keep`, weights also stay all-gathered.
"""

from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
import transformers

from benchmarks.harness.devices import CUDA
from benchmarks.harness.processes import serve
from benchmarks.harness.work import Work
from benchmarks.peers import loop


def main(job: dict[str, Any], options: list[str]) -> list[dict[str, float]]:
    work, device = Work(**job), loop.take_device()
    deepspeed.init_distributed("nccl" if CUDA else "gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype).train()
    zero = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": 25_000_000}
    if "keep" in options:  # A parameter below this size stays all-gathered.
        zero["stage3_param_persistence_threshold"] = model.num_parameters()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,  # Each call of `step` is an optimizer step, which is timed apart.
        "gradient_clipping": loop.CLIP,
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

    return loop.train(work, device, gradients, engine.step)


if __name__ == "__main__":
    serve(main)
