"""Full training of a mixture of experts, beside FSDP2 and transformers' expert parallelism."""

import tempfile
from pathlib import Path
from typing import Any

import transformers

from benchmarks.harness.case import Case
from benchmarks.harness.compare import loss_faults
from benchmarks.harness.models import shrunk, write_model
from benchmarks.harness.sides import Side, run_sides
from benchmarks.harness.work import Work
from benchmarks.page.markdown import blocks
from benchmarks.page.tables import batch_of, sides_table

OURS = Side("Ductile", "ours")


def job(folder: str, quick: bool) -> Work:
    if quick:
        return shrunk(Work(folder), "qwen3_moe")
    config = transformers.Qwen3MoeConfig(
        vocab_size=transformers.AutoConfig.from_pretrained(Work.tokenizer).vocab_size,
        hidden_size=512,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_experts=16,
        num_experts_per_tok=2,
        moe_intermediate_size=896,
        norm_topk_prob=True,
        tie_word_embeddings=True,
    )
    return Work(folder, write_model(Path(folder, "model"), config))


def measure(quick: bool = False) -> dict[str, Any]:
    sides = [
        Side("Ductile, owners, `exact: false`", "variant", ("layout.expert=all", "exact=false")),
        Side("Ductile, owners", "variant", ("layout.expert=all",)),
        OURS,
        Side("transformers' expert parallelism, kept", "kept", ("expert_parallel", "keep"), "fsdp2"),
        Side("FSDP2, kept", "kept", ("grouped_mm", "keep"), "fsdp2"),
        Side("transformers' expert parallelism", "default", ("expert_parallel",), "fsdp2", slow=True),
    ]
    with tempfile.TemporaryDirectory() as folder:
        work = job(folder, quick)
        return run_sides(work, [side for side in sides if work.ranks > 1 or "expert_parallel" not in side.options])


def section(result: dict[str, Any]) -> str:
    return blocks(
        f"""`python -m benchmarks moe`: a random Qwen3-MoE of 208M parameters with AdamW, {batch_of(result)}. It has 8
        layers of width 512, each with 16 experts and top-2 routing. "Owners" is expert parallelism, with
        `layout.expert: all`. It needs less memory than the default, but each layer waits for its busiest owner.""",
        sides_table(result),
    )


CASE = Case(
    "Mixture of experts", 40, 5.0, measure, section, loss_faults, needs_bf16=True, summary="a 208M MoE, full training"
)
