"""How time and memory grow with the work, and how the state that a rank holds falls with the ranks."""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

import ductile
from benchmarks.common import PRECISION, Work, most_ranks, on_ranks, read_metrics, serve, write_recipe, write_rows
from benchmarks.markdown import blocks, digits, table, yes
from benchmarks.models import write_model
from ductile.training.job import Request
from ductile.training.machine import peak_memory_mb
from ductile.training.recipe_file import read_recipe
from ductile.training.reporter import Reporter
from ductile.training.worker import train

TIMES = 10
TIME_NOISE, PADDING = 0.25, 0.01  # what a time, and a rank's state, may exceed their proportion by
_LAYERS, _WIDTH, _STEPS, _STEP_ROWS = 2, 256, 6, 4


def measure(quick: bool = False) -> dict[str, Any]:
    growths = {
        "base": (1, 1, 1),
        "depth": (TIMES, 1, 1),
        "data": (1, TIMES, 1),
        "microbatches a window": (1, 1, TIMES),
    }
    sizes = {"hidden_size": _WIDTH, "intermediate_size": 3 * _WIDTH, "num_attention_heads": 4, "vocab_size": 256}
    jobs = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (depth, data, window) in growths.items():
            config = transformers.LlamaConfig(**sizes, num_hidden_layers=_LAYERS * depth)
            model = write_model(Path(folder, f"model-{depth}"), config)
            work = Work(folder, model, steps=_STEPS * data, step_rows=_STEP_ROWS * window, tokenizer=None)
            work = replace(work, length=16 if quick else 128, precision=PRECISION)
            write_rows(work)
            jobs[name] = on_ranks("benchmarks.growth", work.ranks, {"recipe": write_recipe(work, name)})
            steps = [line["seconds"] for line in read_metrics(work, name)]
            jobs[name]["step_seconds"] = statistics.median(steps) * len(steps)
        state = on_ranks("benchmarks.growth", most_ranks(4), {"model": model})
    return {"length": work.length, "precision": PRECISION, "jobs": jobs, "state": state}


def _rank(recipe: str | None = None, model: str | None = None) -> Any:
    with ductile.start() as group:
        return _job(group, recipe) if recipe else _state(group, model)


def _job(group: ductile.Group, recipe: str) -> dict[str, float]:
    """Collective. The imports come first, because they would hide any growth of so small a job."""
    request = Request(read_recipe(Path(recipe), ()))
    ductile.open_model(request.recipe.model)
    group.gather(None)
    memory, started = peak_memory_mb(group.device), time.perf_counter()
    train(request, group, Reporter())
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "memory_mb": max(group.gather(peak_memory_mb(group.device) - memory))}


def _state(group: ductile.Group, model: str) -> list[dict[str, int]]:
    """Collective. On the first one, two and more of the ranks, while the others wait."""
    found = []
    for ranks in range(1, group.world + 1):
        members = torch.distributed.new_group(list(range(ranks)))
        held = held_bytes(ductile.Group(members, group.device), model) if group.rank < ranks else {}
        found.append({"ranks": ranks, **max(group.gather(held), key=lambda held: sum(held.values()))})
    return found


def held_bytes(group: ductile.Group, path: str) -> dict[str, int]:
    """Collective. Inside the second window, when all the state exists."""
    opened = ductile.open_model(path)
    model = ductile.shard(opened.module, group, weights=opened.weights)
    optimizer, window = ductile.Optimizer(model, ductile.AdamW()), ductile.Window(model)
    loss, row = ductile.CausalLoss(model), torch.arange(8)[None]
    window.backward(loss(row, row), count=7)
    optimizer.step(window.finish())
    window.backward(loss(row, row), count=7)
    kinds = {
        "weights": model.pieces.values(),
        "optimizer": [tensor for state in optimizer.record().states.values() for tensor in state.tensors.values()],
        "window": window.record().gradients.values(),
    }
    return {kind: sum(tensor.nbytes for tensor in tensors) for kind, tensors in kinds.items()}


def section(result: dict[str, Any]) -> str:
    base, keys = result["jobs"]["base"], ("step_seconds", "seconds", "memory_mb")
    growth = [["the small job", *(digits(base[key]) for key in keys), ""]]
    for name, job in result["jobs"].items():
        if name != "base":
            steps, whole, memory = factors = [job[key] / base[key] for key in keys]
            met = max(steps, whole) <= TIMES * (1 + TIME_NOISE) and memory <= TIMES
            growth.append([f"{TIMES} times the {name}", *(f"{factor:.1f}x" for factor in factors), yes(met)])
    kinds, state = ("weights", "optimizer", "window"), []
    for held in result["state"]:
        part = sum(held[kind] for kind in kinds) / sum(result["state"][0][kind] for kind in kinds)
        met = part * held["ranks"] <= 1 + PADDING
        state.append([str(held["ranks"]), *(digits(held[kind] / 1e6) for kind in kinds), f"{part:.3f}", yes(met)])
    return blocks(
        "## Growth",
        f"""`python -m benchmarks growth`: one epoch of a Llama with {_LAYERS} layers of width {_WIDTH}, in {_STEPS}
        steps of {_STEP_ROWS} rows of {result["length"]} tokens, in {result["precision"]}.
        The steps' time is their median times their number. The
        whole job also prepares the data, loads and saves. It and the memory are beyond the imports. A time may exceed
        its proportion by {TIME_NOISE:.0%}, for noise.""",
        table(["", "Steps, s", "Whole job, s", "Peak MB a rank", "No faster than the work"], growth),
        f"""The state is the bytes of the pieces that the largest rank holds of that model, inside a window. It leaves
        out gathered weights and buffers. Padding may add {PADDING:.0%}.""",
        table(["Ranks", "Weights, MB", "Optimizer, MB", "Window, MB", "Of one rank's", "Falls as 1/ranks"], state),
    )


if __name__ == "__main__":
    serve(_rank)
