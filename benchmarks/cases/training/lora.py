"""LoRA on the attention and experts of Granite 3.1 1B-A400M, beside FSDP2 with PEFT."""

import tempfile
from typing import Any

from benchmarks.harness.case import Case
from benchmarks.harness.compare import loss_faults
from benchmarks.harness.models import shrunk
from benchmarks.harness.sides import Side, run_sides
from benchmarks.harness.work import Work
from benchmarks.page.markdown import blocks
from benchmarks.page.tables import batch_of, sides_table

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OURS = Side("Ductile, NF4", "ours", ("quantize=nf4",))


def job(folder: str, quick: bool) -> Work:
    work = Work(folder, GRANITE, steps=4, step_rows=4, lr=2e-4, tokenizer=GRANITE, lora_rank=8)
    return shrunk(work, "granitemoe") if quick else work


def measure(quick: bool = False) -> dict[str, Any]:
    sides = [
        Side("Ductile, bf16", "variant"),
        Side("Ductile, NF4, owners", "variant", (*OURS.options, "layout.expert=all")),
        OURS,
        Side("FSDP2 + PEFT, kept", "kept", ("grouped_mm", "keep"), "fsdp2"),
        Side("FSDP2 + PEFT", "default", ("grouped_mm",), "fsdp2", slow=True),
    ]
    with tempfile.TemporaryDirectory() as folder:
        return run_sides(job(folder, quick), sides)


def section(result: dict[str, Any]) -> str:
    return blocks(
        f"""`python -m benchmarks lora`: Granite 3.1 1B-A400M with rank {result["work"]["lora_rank"]} on attention and
        experts, {batch_of(result)}. The peer's base model is in bf16, because transformers cannot quantise fused
        experts to NF4. Each side draws its own initial adapters.""",
        sides_table(result),
    )


CASE = Case("LoRA", 50, 9.3, measure, section, loss_faults, needs_bf16=True, summary="Granite MoE, NF4 and LoRA")
