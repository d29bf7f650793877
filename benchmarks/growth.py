"""How time and memory grow with the work, and how the state that a rank holds falls with the ranks."""

import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

import ductile
from benchmarks.common import (
    PRECISION,
    ROOT,
    Work,
    in_new_process,
    most_ranks,
    on_ranks,
    read_metrics,
    serve,
    write_recipe,
    write_rows,
)
from benchmarks.markdown import blocks, digits, table, yes
from benchmarks.models import write_model
from ductile.data.cache import open_cache
from ductile.data.corpus import prepare
from ductile.data.encode import Vocabulary
from ductile.data.source import Settings, Source
from ductile.launch.worker import train
from ductile.models.description import Description, find_model
from ductile.recipe.parser import read_recipe
from ductile.training.callbacks.reporter import Reporter
from ductile.training.job import Request
from ductile.training.machine import peak_memory_mb

TIMES = 10
TIME_NOISE, PADDING = 0.25, 0.01  # what a time, and a rank's state, may exceed their proportion by
_LAYERS, _WIDTH, _STEPS, _STEP_ROWS = 2, 256, 6, 4
_EVALUATION_ROWS, _ROW_CHARACTERS = 500, 3_000_000
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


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
        inputs = measure_inputs(Path(folder), quick)
    return {"length": work.length, "precision": PRECISION, "jobs": jobs, "state": state, "inputs": inputs}


def measure_inputs(folder: Path, quick: bool) -> dict[str, list[dict[str, float]]]:
    """Evaluation and long rows, each at two sizes. Every measurement has a process, and so a peak, of its own."""
    rows, characters = (20, 30_000) if quick else (_EVALUATION_ROWS, _ROW_CHARACTERS)
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=256
    )
    work = Work(
        str(folder), write_model(folder / "tiny", config), steps=1, length=16, tokenizer=None, precision=PRECISION
    )
    found: dict[str, list[dict[str, float]]] = {}
    for times in (1, TIMES):
        write_rows(replace(work, step_rows=rows * times))
        held_out = work.data.rename(folder / "held-out.jsonl")
        write_rows(work)
        request = {"recipe": write_recipe(work, f"evaluation {times}"), "overrides": [f"data.eval={held_out}"]}
        found.setdefault("evaluation", []).append({"size": rows * times, **on_ranks("benchmarks.growth", 1, request)})
        for shape in ("text", "chat", "tokens"):
            (path := folder / "long.jsonl").write_text(json.dumps(_long_row(shape, characters * times)))
            size = {"size": path.stat().st_size}
            found.setdefault(shape, []).append(size | in_new_process(_prepare_row, path, folder / "cache"))
    return found


def _long_row(shape: str, characters: int) -> dict[str, Any]:
    if shape == "tokens":
        return {"input_ids": [10_000 + 7 * number % 30_000 for number in range(characters // 7)]}
    speeches = (ROOT / "examples/data/speeches-train.jsonl").read_text().splitlines()
    text = "\n\n".join(json.loads(line)["text"] for line in speeches)
    text = (text * (characters // len(text) + 1))[:characters]
    if shape == "text":
        return {"text": text}
    return {"messages": [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": text}]}


def _prepare_row(path: Path, cache: Path) -> dict[str, float]:
    tokenizer = Description.read(Work.tokenizer, find_model(Work.tokenizer)).tokenizer()
    tokenizer.chat_template = _TEMPLATE
    settings = Settings(2048, len(tokenizer), stretch_to=path.stat().st_size)
    memory, started = peak_memory_mb(cpu := torch.device("cpu")), time.perf_counter()
    with open_cache(str(cache)) as opened:
        prepare([Source(str(path))], settings, Vocabulary(lambda: tokenizer, Work.model), opened)
    return {"seconds": time.perf_counter() - started, "memory_mb": peak_memory_mb(cpu) - memory}


def _rank(recipe: str | None = None, model: str | None = None, overrides: Sequence[str] = ()) -> Any:
    with ductile.start() as group:
        return _job(group, recipe, overrides) if recipe else _state(group, model)


def _job(group: ductile.Group, recipe: str, overrides: Sequence[str]) -> dict[str, float]:
    """Collective. The imports come first, because they would hide any growth of so small a job."""
    request = Request(read_recipe(Path(recipe), overrides))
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
        *(_inputs_section(result["inputs"]) if "inputs" in result else ()),
    )


def _inputs_section(inputs: dict[str, list[dict[str, float]]]) -> list[str]:
    labels = {"text": "one text", "chat": "one chat", "tokens": "one pre-tokenised row"}
    rows = []
    for name, (small, large) in inputs.items():
        met = large["seconds"] <= small["seconds"] * TIMES * (1 + TIME_NOISE)
        for one in (small, large):
            label = (
                f"{labels[name]} of {digits(one['size'] / 1e6)} MB"
                if name in labels
                else f"{one['size']:,} evaluation rows"
            )
            multiple = f"{one['memory_mb'] * 1e6 / one['size']:.1f}x" if name in labels else ""
            verdict = yes(met) if one is large else ""
            rows.append([label, digits(one["seconds"]), f"{one['memory_mb']:,.0f}", multiple, verdict])
    return [
        """Evaluation is a whole job on one rank: one step of a one-layer Llama of width 32, and then its evaluation
        rows, of 16 tokens each. A long row is read and tokenised into the cache, with SmolLM2's tokenizer. The text is
        split, and the others stay whole.""",
        table(["", "Seconds", "Peak MB", "Of the file's size", "No faster than the work"], rows),
    ]


if __name__ == "__main__":
    serve(_rank)
