"""One rank of FSDP2, set up as its documentation advises.

With the option `keep`, weights stay all-gathered and gradients are reduce-scattered once per step. `grouped_mm` selects
that implementation of transformers' experts. `expert_parallel` adds transformers' own expert parallelism.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.distributed import DistributedConfig

from benchmarks.harness.processes import serve
from benchmarks.harness.work import Work
from benchmarks.peers import loop


def main(job: dict[str, Any], options: list[str]) -> list[dict[str, float]]:
    work, device, keep = Work(**job), loop.take_device(), "keep" in options
    model = _sharded_model(work, device, options)
    by_mesh = defaultdict(list)  # Neither the gradient norm nor fused AdamW can mix device meshes.
    for parameter in (p for p in model.parameters() if p.requires_grad):
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    muon = work.optimizer == "muon"
    matrices = [p for p in model.model.layers.parameters() if muon and p.ndim == 2]
    others = [{"params": [p for p in same if not any(p is m for m in matrices)]} for same in by_mesh.values()]
    optimizers = [torch.optim.AdamW(others, lr=work.lr, weight_decay=0.0, fused=True)]
    if muon:
        optimizers.append(torch.optim.Muon(matrices, lr=work.lr, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"))

    def gradients(microbatches: torch.Tensor) -> Iterator[torch.Tensor]:
        for number, row in enumerate(microbatches, 1):
            if keep:
                model.set_requires_gradient_sync(number == len(microbatches))
                model.set_reshard_after_backward(number == len(microbatches))
            loss = model(input_ids=row, labels=row, use_cache=False).loss
            (loss / len(microbatches)).backward()
            yield loss

    def update() -> None:
        norms = [torch.nn.utils.get_total_norm([p.grad for p in same]).full_tensor() for same in by_mesh.values()]
        for same in by_mesh.values():
            torch.nn.utils.clip_grads_with_norm_(same, loop.CLIP, torch.stack(norms).norm())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return loop.train(work, device, gradients, update)


def _sharded_model(work: Work, device: torch.device, options: list[str]) -> Any:
    mesh = init_device_mesh(device.type, (work.ranks,))
    loading = {"experts_implementation": "grouped_mm"} if "grouped_mm" in options else {}
    if "expert_parallel" in options:
        sizes = {"fsdp_size": work.ranks, "ep_size": work.ranks}
        loading["distributed_config"] = DistributedConfig(**sizes, fsdp_mixed_precision=True)
    dtype = work.dtype if work.lora_rank else torch.float32  # Frozen weights need no fp32 master copy.
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype, **loading).train()
    if work.lora_rank:
        add_adapters(model, work.lora_rank)
    if "expert_parallel" not in options:
        policy = MixedPrecisionPolicy(param_dtype=work.dtype, reduce_dtype=torch.float32)
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh, mp_policy=policy)
        fully_shard(model, mesh=mesh, mp_policy=policy)
    if "keep" in options:
        model.set_reshard_after_forward(False)
    return model


def add_adapters(model: torch.nn.Module, rank: int) -> None:
    import peft

    torch.manual_seed(0)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=attention, target_parameters=stacks)
    peft.get_peft_model(model, config)


if __name__ == "__main__":
    serve(main)
