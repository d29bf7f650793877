"""A rank's activation memory for one long row, at several context degrees."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import ductile
from benchmarks.harness.case import Case
from benchmarks.harness.devices import PRECISION, most_ranks
from benchmarks.harness.models import write_model
from benchmarks.harness.processes import on_ranks, serve
from benchmarks.page.markdown import blocks, table
from ductile.files.dtypes import PRECISIONS
from ductile.training.machine import peak_memory_mb

_LAYERS, _WIDTH, _HEADS, _KEY_HEADS, _LENGTH, _SHORT = 8, 256, 8, 2, 8192, 16
_MOST_AT_DEGREE_2 = 0.6
# glibc then returns each freed tensor to the system, so the resident size follows the tensors that are alive.
_HEAP = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def measure(quick: bool = False) -> dict[str, Any]:
    heads = {"num_attention_heads": _HEADS, "num_key_value_heads": _KEY_HEADS}
    sizes = {"vocab_size": 4096, "hidden_size": _WIDTH, "intermediate_size": 7 * _WIDTH // 2}
    config = transformers.LlamaConfig(**heads, **sizes, num_hidden_layers=_LAYERS, max_position_embeddings=_LENGTH)
    with tempfile.TemporaryDirectory() as folder:
        request = {"model": write_model(Path(folder), config), "length": _LENGTH // 4 if quick else _LENGTH}
        degrees = [degree for degree in (1, 2, 4) if most_ranks(degree) == degree]
        found = [{"degree": n, **on_ranks("benchmarks.cases.context", n, request, _HEAP)} for n in degrees]
    return {"length": request["length"], "precision": PRECISION, "degrees": found}


def _rank(model: str, length: int) -> dict[str, Any]:
    """A peak can only rise, so the short rows run first, and the long one first with recompute."""
    with ductile.start() as group:
        windows, found = {}, {}
        for name, recompute in {"recomputed_mb": True, "kept_mb": False}.items():
            opened = ductile.open_model(model, PRECISIONS[PRECISION])
            options = {"weights": opened.weights, "recompute": recompute, "context_degree": group.world}
            windows[name] = ductile.Window(ductile.shard(opened.module, group, **options))
            _train_on_a_row(windows[name], _SHORT)
        before = peak_memory_mb(group.device)
        for name, window in windows.items():
            found["loss"] = _train_on_a_row(window, length)
            found[name] = max(group.gather(peak_memory_mb(group.device) - before))
        return found


def _train_on_a_row(window: ductile.Window, length: int) -> float:
    row = torch.randint(4096, (1, length), generator=torch.Generator().manual_seed(0))
    window.backward(loss := ductile.CausalLoss(window.model)(row, row), count=length - 1)
    return loss.item() / (length - 1)


def faults(result: dict[str, Any]) -> list[str]:
    alone, *others = result["degrees"]
    found = [f"degree {one['degree']} has another loss" for one in others if abs(one["loss"] - alone["loss"]) > 1e-3]
    if others and others[0]["kept_mb"] > _MOST_AT_DEGREE_2 * alone["kept_mb"]:
        found.append(f"degree 2 needs more than {_MOST_AT_DEGREE_2} of the activation memory")
    return found


def section(result: dict[str, Any]) -> str:
    alone, rows = result["degrees"][0], []
    for one in result["degrees"]:
        cells = ((f"{one[key]:,.0f}", f"{one[key] / alone[key]:.2f}") for key in ("kept_mb", "recomputed_mb"))
        rows.append([str(one["degree"]), *(cell for pair in cells for cell in pair), f"{one['loss']:.4f}"])
    return blocks(
        f"""`python -m benchmarks context`: the forward and backward pass of one row of {result["length"]:,} tokens, on
        as many ranks as the [context degree](context.md). The model is a Llama with {_LAYERS} layers of width {_WIDTH},
        {_HEADS} heads and {_KEY_HEADS} key-value heads, in {result["precision"]}. Activation memory is how far the
        largest rank's peak rises above its peak for a row of {_SHORT} tokens. It includes the all-to-alls' buffers.""",
        table(["Degree", "Activations, MB", "Of degree 1", "With `recompute`, MB", "Of degree 1", "Loss"], rows),
    )


CASE = Case("Context parallelism", 75, 1.5, measure, section, faults)

if __name__ == "__main__":
    serve(_rank)
