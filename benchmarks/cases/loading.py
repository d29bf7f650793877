"""The memory and time that a rank takes to load a quantised model, at two sizes.

The larger model has ten times the experts, so that its largest tensors grow with it. Each measurement runs in new
processes.
"""

import ctypes
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import ductile
from benchmarks.harness.case import Case
from benchmarks.harness.processes import on_ranks, serve
from benchmarks.page.markdown import blocks, table
from ductile.training.machine import peak_memory_mb

_RANKS, _EXPERTS, _WIDTH = 2, 6, 1024
_MOST_GROWTH_MB = 32  # of what a rank takes beyond its share, from the smaller model to the larger
_INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}}
_SETTINGS = {
    "bf16": None,
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "MXFP4": {"quant_method": "mxfp4"},
    "INT4": {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": _INT4}},
}


def _codes(*shape: int) -> torch.Tensor:
    """Random bytes, none of which is a NaN in FP8."""
    return torch.randint(0x7F, shape, dtype=torch.uint8)


def _stored(key: str, shape: torch.Size, form: str) -> dict[str, torch.Tensor]:
    """A weight's tensors in the files. Only the experts are quantised."""
    if form == "bf16" or ".experts." not in key or key.endswith("bias"):
        return {key: torch.full(shape, 0.01, dtype=torch.bfloat16)}
    if form == "MXFP4":
        grid = shape[0], shape[2], shape[1] // 32
        return {f"{key}_blocks": _codes(*grid, 16), f"{key}_scales": torch.full(grid, 120, dtype=torch.uint8)}
    rows, columns = shape
    if form == "FP8":
        scales = torch.rand(-(-rows // 128), -(-columns // 128))
        return {key: _codes(rows, columns).view(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
    return {
        f"{key}_packed": _codes(rows, columns // 2).view(torch.int32),
        f"{key}_scale": torch.rand(rows, columns // 32).bfloat16(),
        f"{key}_shape": torch.tensor(shape),
    }


def write_model(folder: Path, form: str, experts: int, width: int) -> int:
    """Write a mixture of two layers, and return its parameter count."""
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2, "vocab_size": 256}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "num_local_experts": experts}
    config = transformers.AutoConfig.for_model("gpt_oss" if form == "MXFP4" else "mixtral", **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    if _SETTINGS[form]:
        config.quantization_config = _SETTINGS[form]
    config.save_pretrained(folder)
    shapes = {key: tensor.shape for key, tensor in revert_weight_conversion(model, model.state_dict()).items()}
    tensors = {name: tensor for key, shape in shapes.items() for name, tensor in _stored(key, shape, form).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return sum(map(math.prod, shapes.values()))


def load(folder: str, lora: bool) -> dict[str, float]:
    """On each rank: open and shard the model as a run does. The result is the largest of the ranks' figures."""
    with ductile.start("cpu") as group:
        ductile.open_model(folder, torch.bfloat16, random_seed=0)  # which imports the model's code
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise loading would reuse freed memory, which is already resident.
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before, started = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
        opened = ductile.open_model(folder, torch.bfloat16, lora=ductile.Lora() if lora else None)
        model = ductile.shard(opened.module, group, weights=opened.weights, storage_dtype=torch.float32)
        seconds, share = time.perf_counter() - started, sum(piece.nbytes for piece in model.pieces.values()) / 1e6
        mine = {"seconds": seconds, "share_mb": share, "beyond_mb": peak_memory_mb(group.device) - before - share}
        everyone = group.gather(mine)
        return {key: max(figures[key] for figures in everyone) for key in mine}


def measure(quick: bool = False) -> dict[str, Any]:
    rows: dict[tuple[str, bool], list[dict[str, float]]] = {}
    for form in ["FP8"] if quick else _SETTINGS:
        for times in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                parameters = write_model(Path(folder), form, _EXPERTS * times, 64 if quick else _WIDTH)
                for lora in (False,) if quick or form == "bf16" else (False, True):
                    found = on_ranks("benchmarks.cases.loading", _RANKS, {"folder": folder, "lora": lora})
                    rows.setdefault((form, lora), []).append(found | {"parameters": parameters})
    return {"rows": [{"format": form, "lora": lora, "sizes": sizes} for (form, lora), sizes in rows.items()]}


def _label(row: dict[str, Any]) -> str:
    return f"{row['format']}, {'LoRA' if row['lora'] else 'full training'}"


def section(result: dict[str, Any]) -> str:
    columns = ("share_mb", ",.0f"), ("beyond_mb", ",.0f"), ("seconds", ".1f")
    rows = (
        [_label(row), *(" and ".join(format(size[key], style) for size in row["sizes"]) for key, style in columns)]
        for row in result["rows"]
    )
    small, large = (f"{size['parameters'] / 1e6:.0f}M" for size in result["rows"][0]["sizes"])
    return blocks(
        f"""`python -m benchmarks loading`: `open_model` and `shard` on {_RANKS} CPU ranks, for mixtures of {small} and
        {large} parameters whose experts are stored in each [format](formats.md). The larger has ten times the experts.
        A rank's share is its pieces: fp32 weights for full training, and the stored bytes for LoRA. The next column is
        how far its peak resident size rose beyond that. Each figure is the larger of the ranks', from one try, with
        the files in the page cache.""",
        table(["Files", "A rank's share, MB", "Peak beyond the share, MB", "Seconds"], rows),
    )


def faults(result: dict[str, Any]) -> list[str]:
    return [
        f"{_label(row)} takes more beyond its share as the model grows"
        for row in result["rows"]
        if row["sizes"][1]["beyond_mb"] - row["sizes"][0]["beyond_mb"] > _MOST_GROWTH_MB
    ]


CASE = Case("Loading", 85, 2.5, measure, section, faults)

if __name__ == "__main__":
    serve(load)
