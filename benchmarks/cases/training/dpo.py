"""DPO on all of SmolLM2-135M's weights, beside TRL on FSDP2."""

import tempfile
from typing import Any

from benchmarks.harness.case import Case
from benchmarks.harness.compare import loss_faults
from benchmarks.harness.limit import dpo_matmuls
from benchmarks.harness.models import shrunk
from benchmarks.harness.sides import Side, run_sides
from benchmarks.harness.work import DPO_BETA, Work, prompt_length, write_pairs
from benchmarks.page.markdown import blocks
from benchmarks.page.tables import sides_table


def measure(quick: bool = False) -> dict[str, Any]:
    sides = [
        Side("Ductile", "ours", (f"objective={{name: dpo, beta: {DPO_BETA}}}",)),
        Side("TRL on FSDP2, kept", "kept", ("keep",), "trl_dpo"),
        Side("TRL on FSDP2", "default", (), "trl_dpo", slow=True),
    ]
    with tempfile.TemporaryDirectory() as folder:
        work = Work(folder, steps=3, step_rows=4, lr=2e-5)
        work = shrunk(work, "llama") if quick else work
        return run_sides(work, sides, write_data=write_pairs, count_matmuls=dpo_matmuls)


def section(result: dict[str, Any]) -> str:
    work, prompt = result["work"], prompt_length(result["work"]["length"])
    return blocks(
        f"""`python -m benchmarks dpo`: SmolLM2-135M with AdamW, {work["step_rows"]} pairs per step. A pair has a prompt
        of {prompt} tokens and two answers of {work["length"] - prompt}, and the speed counts the answers' tokens. Each
        side runs its own sharded reference model, in bf16, on every microbatch.""",
        sides_table(result),
        f"""The peer is `DPOTrainer`'s models, collator and loss, without activation checkpointing. Accelerate offers
        FSDP only on accelerators, so the benchmark shards the models itself and runs them in the other peers' loop.
        Beta is {DPO_BETA}. With a usual one, the loss would mostly show how each side rounds its log-probabilities.""",
    )


CASE = Case("DPO", 52, 7.0, measure, section, loss_faults, needs_bf16=True, summary="SmolLM2-135M, DPO")
