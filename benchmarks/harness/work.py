"""The job that all sides of a training benchmark run, and the files that describe it."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import ROOT
from benchmarks.harness.devices import most_ranks
from ductile.files.dtypes import PRECISIONS

DPO_BETA = 0.001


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


def write_pairs(work: Work) -> None:
    """Write preference pairs to `work.data`, each made of two of the rows of `write_rows`."""
    write_rows(replace(work, step_rows=2 * work.step_rows))
    rows = [json.loads(line)["input_ids"] for line in work.data.read_text().splitlines()]
    work.data.write_text(as_pairs(rows))


def as_pairs(rows: list[list[int]]) -> str:
    """Return JSON lines in which each two rows are a pair, with the first one's beginning as the prompt."""
    cut = prompt_length(len(rows[0]))
    return "".join(
        json.dumps({"prompt_ids": first[:cut], "chosen_ids": first[cut:], "rejected_ids": second[cut:]}) + "\n"
        for first, second in zip(rows[::2], rows[1::2], strict=True)
    )


def prompt_length(length: int) -> int:
    return length // 4


def output_of(work: Work, name: str) -> Path:
    return Path(work.folder, "run" + "".join(filter(str.isalnum, name)))


def write_recipe(work: Work, name: str) -> str:
    recipe = {
        "model": work.model,
        "output": str(output_of(work, name)),
        "steps": work.steps,
        "precision": work.precision,
        "threads": 1,
        "recompute": False,  # as the peers run, whatever memory is free
        "offload": "none",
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
