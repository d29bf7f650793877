"""One rank of the peer of `make gpu`: transformers with FSDP2 and fused AdamW. `gpu.jobs.OPTIONS` lists its options."""

import json
import os
import sys
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.findings import note
from benchmarks.gpu.jobs import TIMED_STEPS, WARM_UP_STEPS, Job
from benchmarks.harness.devices import now
from benchmarks.peers import packed_attention
from benchmarks.peers.fsdp2 import add_adapters
from benchmarks.peers.loop import CLIP, compiled
from ductile.training.machine import cores, peak_memory_mb

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_KEPT_BYTES, _KEPT_SHARE = 6, 0.3  # A parameter that stays gathered takes a bf16 weight and an fp32 gradient.


def main(job: Job, options: list[str]) -> None:
    device = _join(job)
    model = _load(job, options, device)
    sharded = "unsharded" not in options
    keep = "kept" in options if job.name == "offload" else sharded and _fits_gathered(model, device)
    if sharded:
        _shard(model, job, keep)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=job.lr, weight_decay=0.0, fused=True)
    loss_of = _loss_function(model, options, device)
    microbatches, targets = _microbatches(job, options, device)
    if device.type == "cuda":  # Loading puts the whole model on each GPU, which a careful user would avoid.
        torch.cuda.reset_peak_memory_stats(device)

    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        started, total = now(device), torch.zeros((), device=device)
        for number, (inputs, labels, count) in enumerate(microbatches, 1):
            if keep:
                model.set_requires_gradient_sync(number == len(microbatches))
                model.set_reshard_after_backward(number == len(microbatches))
            with nullcontext() if sharded else torch.autocast(device.type, torch.bfloat16):
                loss = loss_of(inputs, labels) * (count / targets)
            (loss * job.ranks).backward()  # The ranks' gradients are averaged.
            total += loss.detach()
        if not sharded and job.ranks > 1:
            _average([parameter.grad for parameter in trained])
        torch.nn.utils.clip_grad_norm_(trained, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        seconds, memory = now(device) - started, torch.tensor(peak_memory_mb(device), device=device)
        dist.all_reduce(total)
        dist.all_reduce(memory, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            note(loss=total.item(), tokens=targets, seconds=seconds, peak_memory_mb=round(memory.item(), 1))
    dist.destroy_process_group()


def dpo(job: Job, options: list[str]) -> None:
    from benchmarks.peers import trl_dpo

    sizes = {"ranks": job.ranks, "steps": WARM_UP_STEPS + TIMED_STEPS, "step_rows": job.step_rows, "length": job.length}
    work = {"folder": job.folder, "model": str(job.model), "lr": job.lr, **sizes}
    _join(job)
    rank = dist.get_rank()
    for step in trl_dpo.main(work, [*options, "keep"], str(job.file("data.jsonl"))):
        if rank == 0:
            note(**step)


def _join(job: Job) -> torch.device:
    device = torch.device("cpu")
    if job.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    backend = "nccl"
    if (
        job.name == "offload"
    ):  # The CPU adds up the gradients, takes their norm and updates. torchrun gives it 1 thread.
        backend = "cuda:nccl,cpu:gloo"
        torch.set_num_threads(max(1, cores() // job.ranks))
    dist.init_process_group(backend if job.device == "cuda" else "gloo", **alone)
    return device


def _load(job: Job, options: list[str], device: torch.device) -> Any:
    if any(option.startswith("liger") for option in options):
        _use_liger(job, options)
    loading = {"attn_implementation": packed_attention.implementation(options), "device_map": device}
    if "num_experts" in job.config and "liger_experts" not in options:
        loading["experts_implementation"] = "grouped_mm"
    if "nf4" in options:  # transformers does not quantise fused experts.
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        loading["quantization_config"] = transformers.BitsAndBytesConfig(**nf4)
    dtype = torch.bfloat16 if job.lora_rank else torch.float32  # Frozen weights need no fp32 master copy.
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, **loading)
    if job.lora_rank:
        add_adapters(model, job.lora_rank)
    if "compile" in options:
        for layer in model.model.layers:  # PEFT gives adapted experts a new class at each call, which recompiles.
            module = layer.self_attn if job.lora_rank else layer
            module.forward = compiled(module.forward, device)
    return model.train()


def _use_liger(job: Job, options: list[str]) -> None:
    os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # Autotuning would compile over a hundred kernels.
    import liger_kernel.transformers as liger

    layers = "liger" in options
    swiglu = "liger_experts" in options if "num_experts" in job.config else layers
    apply = getattr(liger, f"apply_liger_kernel_to_{job.config['model_type']}")
    apply(rope=layers, rms_norm=layers, swiglu=swiglu, fused_linear_cross_entropy="liger_loss" in options)


def _fits_gathered(model: Any, device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    kept = sum(p.numel() * (_KEPT_BYTES if p.requires_grad else p.itemsize) for p in model.parameters())
    return kept <= _KEPT_SHARE * torch.cuda.get_device_properties(device).total_memory


def _shard(model: Any, job: Job, keep: bool) -> None:
    mesh, policy = init_device_mesh(job.device, (job.ranks,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    offload = CPUOffloadPolicy(pin_memory=job.device == "cuda") if job.name == "offload" else OffloadPolicy()
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, offload_policy=offload, reshard_after_forward=not keep)
    fully_shard(model, mesh=mesh, mp_policy=policy, offload_policy=offload, reshard_after_forward=False)


def _loss_function(model: Any, options: list[str], device: torch.device) -> Any:
    """Return a function that computes the mean loss over a microbatch's targets."""
    if "compiled_loss" not in options:
        return lambda inputs, labels: model(**inputs, labels=labels, use_cache=False).loss
    cross_entropy = compiled(lambda logits, targets: F.cross_entropy(logits[0].float(), targets), device)
    # A row's first label is ignored, so rolling it to the end shifts the labels without slicing the logits.
    return lambda inputs, labels: cross_entropy(model(**inputs, use_cache=False).logits, labels[0].roll(-1))


def _microbatches(job: Job, options: list[str], device: torch.device) -> tuple[list[Any], int]:
    """Return this rank's (inputs, labels, target count) for each microbatch, and the target count of all ranks."""
    rows, rank = json.loads(job.file("rows.json").read_text()), dist.get_rank()
    lengths = [[*map(len, row)] for row in rows]
    extras = packed_attention.arguments(lengths, options, device) if job.packed else [{}] * len(rows)
    found = []
    for row, extra in zip(rows, extras, strict=True):
        ids = torch.tensor([[token for document in row for token in document]], device=device)
        labels = torch.tensor([[label for document in row for label in (-100, *document[1:])]], device=device)
        found.append(({"input_ids": ids, **extra}, labels, job.length - len(row)))
    return found[rank :: job.ranks], sum(count for *_, count in found)


def _average(gradients: list[Tensor]) -> None:
    dist.all_reduce(flat := torch.cat([gradient.flatten() for gradient in gradients]) / dist.get_world_size())
    for gradient, part in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))


if __name__ == "__main__":
    with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
        asked = Job(**json.loads(sys.argv[1]))
        (dpo if asked.name == "dpo" else main)(asked, sys.argv[2:])
