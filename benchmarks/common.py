"""The job that both sides of a training benchmark run, and how each side is started."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import transformers

from ductile.training import machine

ROOT = Path(__file__).parent.parent
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Work:
    folder: str
    model: str = "HuggingFaceTB/SmolLM2-135M"
    optimizer: str = "adamw"
    ranks: int = 2
    steps: int = 6
    step_rows: int = 8
    length: int = 512
    lr: float = 1e-4

    @property
    def data(self) -> Path:
        return Path(self.folder, "rows.jsonl")


@dataclass(frozen=True)
class Result:
    name: str
    steps: list[dict[str, float]]  # lines of metrics

    def least(self, key: str) -> float:
        """Of the steps after the warm-up. Whatever else runs on the host can only add time."""
        return min(step[key] for step in self.steps[WARM_UP_STEPS:])

    @property
    def tokens_a_second(self) -> float:
        return self.least("tokens") / self.least("seconds")

    @property
    def memory_mb(self) -> float:
        return self.steps[-1]["peak_memory_mb"]

    @property
    def loss(self) -> float:
        return self.steps[-1]["loss"]


def write_rows(work: Work) -> None:
    """The speeches, cut into full rows, so that neither side pads."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    lines = (ROOT / "examples/data/speeches-train.jsonl").read_text().splitlines()
    ids = [token for line in lines for token in tokenizer(json.loads(line)["text"])["input_ids"]]
    needed = work.steps * work.step_rows * work.length
    ids *= -(-needed // len(ids))
    rows = (ids[start : start + work.length] for start in range(0, needed, work.length))
    work.data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def _output(work: Work, name: str) -> Path:
    return Path(work.folder, "run" + "".join(filter(str.isalnum, name)))


def write_recipe(work: Work, name: str) -> str:
    recipe = {
        "model": work.model,
        "output": str(_output(work, name)),
        "steps": work.steps,
        "precision": "bf16",
        "threads": 1,
        "data": {"train": str(work.data), "max_length": work.length, "shuffle": False},
        "batch": {"step_rows": work.step_rows},
        "optimizer": {"name": work.optimizer, "lr": work.lr},
    }
    (path := Path(work.folder, "recipe.yaml")).write_text(json.dumps(recipe))
    return str(path)


def run_ductile(work: Work, name: str = "Ductile", *overrides: str) -> Result:
    """The command, as a user runs it, with its default settings."""
    _run("-m", "ductile", "train", write_recipe(work, name), *overrides, "--ranks", str(work.ranks))
    return Result(name, [*map(json.loads, (_output(work, name) / "metrics.jsonl").read_text().splitlines())])


def run_fsdp2(work: Work, name: str, *flags: str, environment: dict[str, str] | None = None) -> Result:
    launcher = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={work.ranks}"
    _run(*launcher, "-m", "benchmarks.fsdp2", json.dumps(asdict(work)), *flags, environment=environment)
    return Result(name, json.loads(Path(work.folder, "fsdp2.json").read_text()))


def _run(*arguments: str, environment: dict[str, str] | None = None) -> None:
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | (environment or {}), capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def print_throughput(results: list[Result], tolerance: float = 0.01) -> None:
    print(describe_machine())
    print(f"{'':60}{'tokens/s':>10}{'MB a rank':>11}{'last loss':>11}")
    for result in results:
        print(f"{result.name:60}{result.tokens_a_second:10.0f}{result.memory_mb:11.0f}{result.loss:11.4f}")
    require_same_loss(results, tolerance)


def print_ratios(ours: Result, peers: list[Result]) -> None:
    peer = max(peers, key=lambda peer: peer.tokens_a_second)
    speed, memory = ours.tokens_a_second / peer.tokens_a_second, ours.memory_mb / peer.memory_mb
    print(f"{ours.name} against {peer.name}: {speed:.2f} of its speed, in {memory:.2f} of its memory")


def require_same_loss(results: list[Result], tolerance: float = 0.01) -> None:
    """Or the sides did not do the same work."""
    losses = [result.loss for result in results]
    if max(losses) - min(losses) > tolerance * min(losses):
        sys.exit(f"the final losses differ by more than {tolerance:.0%}: {losses}")


def describe_machine() -> str:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    facts = machine.environment(device)
    return f"{machine.cores()} cores, Python {platform.python_version()}, " + ", ".join(map(" ".join, facts.items()))
