"""A rank's activation memory for one long row, at several context degrees."""

import ctypes
import platform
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
from ductile.launch.attempt import HEAP_SETTINGS
from ductile.training.machine import peak_memory_mb

_LAYERS, _WIDTH, _HEADS, _KEY_HEADS, _LENGTH, _SHORT = 8, 256, 8, 2, 8192, 16
_MOST_AT_DEGREE_2 = 0.6
_HEAP = {"GLIBC_TUNABLES": HEAP_SETTINGS}  # as `--ranks` sets it
_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4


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
    """A peak can only rise, so the passes run in the order of their memory."""
    with ductile.start() as group:
        windows, found = {}, {}
        _return_freed_tensors(True)
        for name, recompute in {"recomputed_mb": True, "kept_mb": False}.items():
            opened = ductile.open_model(model, PRECISIONS[PRECISION])
            options = {"weights": opened.weights, "recompute": recompute, "context_degree": group.world}
            windows[name] = ductile.Window(ductile.shard(opened.module, group, **options))
            _train_on_a_row(windows[name], _SHORT)
        before = peak_memory_mb(group.device)
        for name, window in [*windows.items(), ("in_heap_mb", windows["kept_mb"])]:
            _return_freed_tensors(name != "in_heap_mb")
            found["loss"] = _train_on_a_row(window, length)
            found[name] = max(group.gather(peak_memory_mb(group.device) - before))
        return found


def _return_freed_tensors(wanted: bool) -> None:
    """A CPU rank's heap keeps freed memory. Without that, its resident size follows the tensors that are alive."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 16)
        mallopt(_M_MMAP_MAX, wanted << 16)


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
        cells = (f"{one[key]:,.0f} ({one[key] / alone[key]:.2f})" for key in ("kept_mb", "recomputed_mb", "in_heap_mb"))
        rows.append([str(one["degree"]), *cells, f"{one['loss']:.4f}"])
    return blocks(
        f"""`python -m benchmarks context`: the forward and backward pass of one row of {result["length"]:,} tokens, on
        as many ranks as the [context degree](context.md). The model is a Llama with {_LAYERS} layers of width {_WIDTH},
        {_HEADS} heads and {_KEY_HEADS} key-value heads, in {result["precision"]}. Activation memory is how far the
        largest rank's peak rises above its peak for a row of {_SHORT} tokens. It includes the all-to-alls' buffers.
        The first two columns count live tensors. A CPU rank's heap also keeps the gaps that freed ones leave, and the
        third column includes those. In brackets is the share of degree 1's memory.""",
        table(["Degree", "Activations, MB", "With `recompute: true`", "With the heap's gaps", "Loss"], rows),
    )


CASE = Case("Context parallelism", 75, 2.0, measure, section, faults)

if __name__ == "__main__":
    serve(_rank)
