"""The job that all sides of a training benchmark run, and the files that describe it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks import ROOT
from benchmarks.harness.devices import most_ranks
from ductile.files.dtypes import PRECISIONS


@dataclass(frozen=True)
class Work:
    """A training job. Its data, its recipe and its outputs go into `folder`."""

    folder: str
    model: str = "HuggingFaceTB/SmolLM2-135M"
    optimizer: str = "adamw"
    ranks: int = field(default_factory=lambda: most_ranks(2))
    steps: int = 5
    step_rows: int = 8
    length: int = 512
    lr: float = 1e-4
    tokenizer: str | None = "HuggingFaceTB/SmolLM2-135M"  # With None, each byte is a token.
    lora_rank: int = 0
    precision: str = "bf16"

    @property
    def data(self) -> Path:
        return Path(self.folder, "rows.jsonl")

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]


def write_rows(work: Work) -> None:
    """Write the example speeches to `work.data`, cut into full rows so that no side pads."""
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
