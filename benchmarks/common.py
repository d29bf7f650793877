"""The job that all sides of a training benchmark run, and how processes are started for it."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ductile.files.dtypes import PRECISIONS
from ductile.training.machine import emulates

ROOT = Path(__file__).parent.parent
CUDA = torch.cuda.is_available()
# For the benchmarks that are not about one precision.
PRECISION = "fp32" if not CUDA and emulates("bf16") else "bf16"
_DEADLINE_SECONDS = 3600  # a hang must not cost the other benchmarks


def most_ranks(wanted: int) -> int:
    """A rank needs a GPU of its own, but CPU ranks can share cores."""
    return min(wanted, torch.cuda.device_count()) if CUDA else wanted


@dataclass(frozen=True)
class Work:
    folder: str
    model: str = "HuggingFaceTB/SmolLM2-135M"
    optimizer: str = "adamw"
    ranks: int = field(default_factory=lambda: most_ranks(2))
    steps: int = 5
    step_rows: int = 8
    length: int = 512
    lr: float = 1e-4
    tokenizer: str | None = "HuggingFaceTB/SmolLM2-135M"  # with None, a token is a byte
    lora_rank: int = 0
    precision: str = "bf16"

    @property
    def data(self) -> Path:
        return Path(self.folder, "rows.jsonl")

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]


def write_rows(work: Work) -> None:
    """The speeches, cut into full rows so that no side pads."""
    import transformers

    lines = (ROOT / "examples/data/speeches-train.jsonl").read_text().splitlines()
    text = "".join(json.loads(line)["text"] for line in lines)
    if work.tokenizer:
        ids = transformers.AutoTokenizer.from_pretrained(work.tokenizer)(text, verbose=False)["input_ids"]
    else:
        ids = list(text.encode())
    needed = work.steps * work.step_rows * work.length
    ids *= -(-needed // len(ids))
    rows = (ids[start : start + work.length] for start in range(0, needed, work.length))
    work.data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def output_of(work: Work, name: str) -> Path:
    return Path(work.folder, "run" + "".join(filter(str.isalnum, name)))


def write_recipe(work: Work, name: str) -> str:
    recipe = {
        "model": work.model,
        "output": str(output_of(work, name)),
        "steps": work.steps,
        "precision": work.precision,
        "threads": 1,
        "data": {"train": str(work.data), "max_length": work.length, "shuffle": False},
        "batch": {"step_rows": work.step_rows},
        "optimizer": {"name": work.optimizer, "lr": work.lr},
    }
    if rank := work.lora_rank:
        recipe["lora"] = {"rank": rank, "alpha": 2 * rank, "targets": ["attention", "experts"]}
    (path := Path(work.folder, "recipe.yaml")).write_text(json.dumps(recipe))
    return str(path)


def read_metrics(work: Work, name: str) -> list[dict[str, Any]]:
    return [*map(json.loads, (output_of(work, name) / "metrics.jsonl").read_text().splitlines())]


def python(*arguments: str, environment: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run this interpreter, and keep its output. A failure raises with the end of it."""
    command, variables, pipe = [sys.executable, *arguments], os.environ | (environment or {}), subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            out, errors = process.communicate(timeout=_DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # which a launcher passes on to its ranks, unlike a kill
            raise
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} exited {process.returncode}:\n{out[-2000:]}{errors[-8000:]}")
    return subprocess.CompletedProcess(command, 0, out, errors)


def on_ranks(module: str, ranks: int, request: Any, environment: dict[str, str] | None = None) -> Any:
    """Run a module under torchrun. It passes a function to `serve`, and this gives what that returned on rank 0."""
    launcher = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"
    out = python(*launcher, "-m", module, json.dumps(request), environment=environment).stdout
    return json.loads(out.rpartition("result: ")[2].partition("\n")[0])


def serve(function: Callable[..., Any]) -> None:
    result = function(**json.loads(sys.argv[1]))
    if os.environ["RANK"] == "0":
        print(f"result: {json.dumps(result)}\n", end="", flush=True)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a peak of memory of its own, or for settings that would outlast the call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def now(device: torch.device) -> float:
    """The clock, once the device has done what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
