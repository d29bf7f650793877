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
from benchmarks import ROOT
from benchmarks.harness.case import Case
from benchmarks.harness.devices import PRECISION, most_ranks
from benchmarks.harness.models import write_model
from benchmarks.harness.processes import in_new_process, on_ranks, serve
from benchmarks.harness.work import Work, read_metrics, write_recipe, write_rows
from benchmarks.page.markdown import blocks, digits, table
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
            jobs[name] = on_ranks("benchmarks.cases.growth", work.ranks, {"recipe": write_recipe(work, name)})
            steps = [line["seconds"] for line in read_metrics(work, name)]
            jobs[name]["step_seconds"] = statistics.median(steps) * len(steps)
        state = on_ranks("benchmarks.cases.growth", most_ranks(4), {"model": model})
        inputs = measure_inputs(Path(folder), quick)
    return {"length": work.length, "precision": PRECISION, "jobs": jobs, "state": state, "inputs": inputs}


def measure_inputs(folder: Path, quick: bool) -> dict[str, list[dict[str, float]]]:
    """Measure evaluation and long rows at two sizes. Each measurement has its own process, for its own peak memory."""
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
        found.setdefault("evaluation", []).append(
            {"size": rows * times, **on_ranks("benchmarks.cases.growth", 1, request)}
        )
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
    """Collective. Measure the state when it is sharded over 1, 2, ... of the ranks, while the others wait."""
    found = []
    for ranks in range(1, group.world + 1):
        members = torch.distributed.new_group(list(range(ranks)))
        held = held_bytes(ductile.Group(members, group.device), model) if group.rank < ranks else {}
        found.append({"ranks": ranks, **max(group.gather(held), key=lambda held: sum(held.values()))})
    return found


def held_bytes(group: ductile.Group, path: str) -> dict[str, int]:
    """Collective. Return this rank's bytes of each kind of state in the second window, when all of it exists."""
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
    growth = [["the small job", *(digits(base[key]) for key in keys)]]
    for name, job in result["jobs"].items():
        if name != "base":
            label = f"{TIMES} times the {name.replace(' a window', ' per step')}"
            growth.append([label, *(f"{job[key] / base[key]:.1f}x" for key in keys)])
    kinds, state = ("weights", "optimizer", "window"), []
    for held in result["state"]:
        part = sum(held[kind] for kind in kinds) / sum(result["state"][0][kind] for kind in kinds)
        state.append([str(held["ranks"]), *(digits(held[kind] / 1e6) for kind in kinds), f"{part:.3f}"])
    return blocks(
        f"""`python -m benchmarks growth`: how time and memory scale with the work. The small job is one epoch of a
        Llama with {_LAYERS} layers of width {_WIDTH}, in {_STEPS} steps of {_STEP_ROWS} rows of {result["length"]}
        tokens, in {result["precision"]}. The time of the steps is their median multiplied by their number. The whole
        job also prepares the data, loads and saves. Times and memory exclude the imports.""",
        table(["", "Steps, s", "Whole job, s", "Peak MB per rank"], growth),
        """The next table has the sharded state that the largest rank holds for that model during gradient accumulation.
        It excludes all-gathered weights and communication buffers.""",
        table(["Ranks", "Weights, MB", "Optimizer, MB", "Gradients, MB", "Total, relative to one rank"], state),
        *_inputs_section(result["inputs"]),
    )


def _inputs_section(inputs: dict[str, list[dict[str, float]]]) -> list[str]:
    labels = {"text": "one text", "chat": "one chat", "tokens": "one pre-tokenised row"}
    rows = []
    for name, sizes in inputs.items():
        for one in sizes:
            label, multiple = f"{one['size']:,} evaluation rows", ""
            if name in labels:
                label = f"{labels[name]} of {digits(one['size'] / 1e6)} MB"
                multiple = f"{one['memory_mb'] * 1e6 / one['size']:.1f}x"
            rows.append([label, digits(one["seconds"]), f"{one['memory_mb']:,.0f}", multiple])
    return [
        """Evaluation is timed as a whole job on one rank: one step of a one-layer Llama of width 32, and then its
        evaluation rows, of 16 tokens each. A long row is read and tokenised into the cache, with SmolLM2's tokenizer.
        The text is split into rows, and the other two stay whole.""",
        table(["", "Seconds", "Peak MB", "Peak, relative to the file's size"], rows),
    ]


CASE = Case("Growth", 70, 3.6, measure, section)

if __name__ == "__main__":
    serve(_rank)
