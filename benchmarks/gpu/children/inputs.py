"""Write a job's random model, its rows and its recipe. All sides read the same files."""

import json
import sys

import numpy as np
import torch
import transformers

from benchmarks.gpu.findings import note
from benchmarks.gpu.jobs import Job
from benchmarks.harness.limit import dpo_matmuls, step_matmuls
from benchmarks.harness.work import DPO_BETA, Work, as_pairs
from ductile.data.packing import best_fit
from ductile.training.machine import cores

Rows = list[list[list[int]]]  # rows of documents of tokens
_DRAWN_DOCUMENTS = 4096


def write(job: Job) -> None:
    config = transformers.AutoConfig.for_model(**job.config)
    if not job.model.exists():
        torch.manual_seed(0)
        with torch.device(job.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(draft := job.model.with_suffix(".draft"))
        draft.rename(job.model)
    generator = np.random.default_rng(0)
    documents = [generator.integers(config.vocab_size, size=length).tolist() for length in document_lengths(job)]
    lines = "".join(json.dumps({"input_ids": tokens}) + "\n" for tokens in documents)
    job.file("data.jsonl").write_text(as_pairs(documents) if job.name == "dpo" else lines)
    rows = [[documents[index] for index in row] for row in best_fit([*map(len, documents)], job.length)]
    job.file("rows.json").write_text(json.dumps(rows))
    job.file("recipe.yaml").write_text(json.dumps(recipe(job)))
    note(documents=len(documents), step_flops=step_flops(job, config, [*map(len, documents)]))


def document_lengths(job: Job) -> list[int]:
    """Packed documents are log-normal around an eighth of a row, and are chosen to fill a step's rows exactly."""
    if not job.packed:
        return [job.length] * job.step_rows * (2 if job.name == "dpo" else 1)
    drawn = np.random.default_rng(0).lognormal(np.log(job.length / 8), 1.0, _DRAWN_DOCUMENTS)
    lengths = drawn.astype(int).clip(2, job.length).tolist()
    full = [row for row in best_fit(lengths, job.length) if sum(lengths[index] for index in row) == job.length]
    # Best fit packs the documents of some of its rows into those same rows again.
    full.sort(key=lambda row: max(lengths[index] for index in row))
    chosen = [full[(2 * number + 1) * len(full) // (2 * job.step_rows)] for number in range(job.step_rows)]
    return [lengths[index] for index in sorted(index for row in chosen for index in row)]


def step_flops(job: Job, config: transformers.PreTrainedConfig, lengths: list[int]) -> int:
    """Count the FLOPs of a step's necessary matmuls. Attention counts only the causal half within each document."""
    work = Work(job.folder, ranks=job.ranks, step_rows=job.step_rows, length=job.length, lora_rank=job.lora_rank)
    if job.name == "dpo":
        return sum(matmul.flops * times for matmul, times in dpo_matmuls(work, config).items())
    unpacked = sum(matmul.flops * times for matmul, times in step_matmuls(work, config).items())
    unseen = job.step_rows * job.length**2 - sum(length**2 for length in lengths)
    return unpacked - 6 * unseen * config.num_attention_heads * config.head_dim * config.num_hidden_layers


def recipe(job: Job) -> dict[str, object]:
    """Return the job's recipe, with Ductile's defaults otherwise. The run is killed before it saves."""
    keys = {
        "model": str(job.model),
        "output": str(job.file("run")),
        "steps": 1000,
        "device": job.device,
        "precision": "bf16",
        "threads": max(1, min(4, cores() // (2 * job.ranks))),  # Threads read and quantise the weights.
        "data": {"train": str(job.file("data.jsonl")), "max_length": job.length, "pack": job.packed},
        "batch": {"step_rows": job.step_rows},
        "optimizer": {"lr": job.lr},
    }
    keys["data"] |= {"shuffle": False, "cache": str(job.file("cache"))}
    if job.name == "dpo":
        return keys | {"objective": {"name": "dpo", "beta": DPO_BETA}}
    if job.name == "offload":
        return keys | {"offload": "all", "recompute": False}
    if rank := job.lora_rank:
        return keys | {
            "quantize": "nf4",
            "lora": {"rank": rank, "alpha": 2 * rank, "targets": ["attention", "experts"]},
        }
    return keys | ({"layout": {"expert": "all"}} if "num_experts" in job.config else {})


if __name__ == "__main__":
    write(Job(**json.loads(sys.argv[1])))
