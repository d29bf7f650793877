"""`ductile plan`'s memory for the benchmark jobs, and its time for large ones: python -m benchmarks.plan

The training benchmarks print the measured peaks.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks.common import Work, describe_machine, write_recipe
from benchmarks.lora import GRANITE, LORA
from benchmarks.moe import moe_config

DENSE_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}


def plan(work: Work, name: str, *arguments: str) -> None:
    started = time.perf_counter()
    command = [sys.executable, "-m", "ductile", "plan", write_recipe(work, name), "--json", *arguments]
    result = json.loads(
        subprocess.run([*command, "--ranks", str(work.ranks)], stdout=subprocess.PIPE, check=True).stdout
    )
    print(f"{name:32}{result['layout']['memory'] / 1e6:11.0f}{time.perf_counter() - started:9.1f}")


def main() -> None:
    print(describe_machine(), f"{'':32}{'MB a rank':>11}{'seconds':>9}", sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        configs = {
            "moe": moe_config(49152),
            "70B": transformers.LlamaConfig(**DENSE_70B, num_attention_heads=64, num_key_value_heads=8),
            "671B": transformers.DeepseekV3Config(),
        }
        for name, config in configs.items():
            config.save_pretrained(Path(folder, name))
        plan(Work(folder), "dense")
        plan(Work(folder), "dense, weights kept", "keep_gathered=true")
        plan(Work(folder, optimizer="muon", step_rows=2, length=128), "Muon")
        plan(Work(folder, f"{folder}/moe"), "mixture, 2 owners", "layout.expert=all")
        plan(Work(folder, f"{folder}/moe"), "mixture, 1 owner")
        plan(Work(folder, GRANITE, step_rows=4), "LoRA, NF4", *LORA, "quantize=nf4")
        plan(Work(folder, GRANITE, step_rows=4), "LoRA, bf16", *LORA)
        for name in ("70B", "671B"):
            work = Work(folder, f"{folder}/{name}", ranks=1024, step_rows=1024, length=4096)
            plan(work, f"{name} on 1,024 ranks", "device=cuda", "--memory", "80GB")


if __name__ == "__main__":
    main()
