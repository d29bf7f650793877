"""The peer: one rank of FSDP2, set up as its documentation advises. `common.run_fsdp2` starts it."""

import argparse
import json
import os
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.distributed import DistributedConfig

from benchmarks.common import Work
from ductile.training.machine import peak_memory_mb


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("work")
    parser.add_argument("--keep", action="store_true", help="keep weights gathered, and reduce once a step")
    parser.add_argument("--experts", help="transformers' implementation of the experts")
    parser.add_argument("--expert-parallel", action="store_true", help="transformers' own, on top of FSDP2")
    parser.add_argument("--lora", action="store_true", help="PEFT's, of rank 8, on attention and experts")
    arguments = parser.parse_args()
    work = Work(**json.loads(arguments.work))
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    mesh = init_device_mesh(device.type, (work.ranks,))
    rank = dist.get_rank()

    options = {"experts_implementation": arguments.experts} if arguments.experts else {}
    if arguments.expert_parallel:
        sizes = {"fsdp_size": work.ranks, "ep_size": work.ranks}
        options["distributed_config"] = DistributedConfig(**sizes, fsdp_mixed_precision=True)
    dtype = torch.bfloat16 if arguments.lora else torch.float32  # frozen weights need no masters
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype, **options).train()
    if arguments.lora:
        _add_adapters(model)
    if not arguments.expert_parallel:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=not arguments.keep)
        fully_shard(model, mesh=mesh, mp_policy=policy)
    by_mesh = defaultdict(list)  # neither the norm nor the fused update can mix meshes
    for parameter in (p for p in model.parameters() if p.requires_grad):
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    muon = work.optimizer == "muon"
    matrices = [p for p in model.model.layers.parameters() if muon and p.ndim == 2]
    others = [{"params": [p for p in same if not any(p is m for m in matrices)]} for same in by_mesh.values()]
    optimizers = [torch.optim.AdamW(others, lr=work.lr, weight_decay=0.0, fused=True)]
    if muon:
        optimizers.append(torch.optim.Muon(matrices, lr=work.lr, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"))

    rows = torch.tensor([json.loads(line)["input_ids"] for line in work.data.read_text().splitlines()], device=device)
    steps = []
    for window in rows.split(work.step_rows):
        started = _now(device)
        mine = window[rank :: work.ranks]
        total = torch.zeros((), device=device)
        for index, row in enumerate(mine):
            if arguments.keep:
                model.set_requires_gradient_sync(index == len(mine) - 1)
                model.set_reshard_after_backward(index == len(mine) - 1)
            loss = model(input_ids=row[None], labels=row[None], use_cache=False).loss / len(mine)
            loss.backward()
            total += loss.detach()
        dist.all_reduce(total)
        updating = _now(device)
        norms = [torch.nn.utils.get_total_norm([p.grad for p in same]).full_tensor() for same in by_mesh.values()]
        for same in by_mesh.values():
            torch.nn.utils.clip_grads_with_norm_(same, 1.0, torch.stack(norms).norm())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        ended = _now(device)
        memory = torch.tensor(peak_memory_mb(device), device=device)
        dist.all_reduce(memory, dist.ReduceOp.MAX)
        steps.append(
            {
                "loss": total.item() / work.ranks,
                "tokens": work.step_rows * (work.length - 1),
                "seconds": ended - started,
                "update_seconds": ended - updating,
                "peak_memory_mb": memory.item(),
            }
        )
    if rank == 0:
        Path(work.folder, "fsdp2.json").write_text(json.dumps(steps))
    dist.destroy_process_group()


def _add_adapters(model: torch.nn.Module) -> None:
    import peft

    torch.manual_seed(0)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=attention, target_parameters=stacks))


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    main()
