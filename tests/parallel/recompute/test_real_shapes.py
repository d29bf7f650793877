"""The manual's table of what a layer keeps and repeats, counted on the simulated device at real shapes."""

import gc

import pytest
import torch

import ductile
from tests.gpu.footprint.jobs import llama_8b, qwen3_30b_a3b
from tests.parallel.recompute.counting import LEVELS, Watch
from tests.support.paths import ROOT

TOKENS = 4096
MODELS = {
    "Llama-8B": (llama_8b, {}),
    "Llama-8B, NF4 with LoRA on every matrix": (
        llama_8b,
        {"lora": ductile.Lora(16, targets=["all"]), "quantize": "nf4"},
    ),
    "Qwen3-30B-A3B": (qwen3_30b_a3b, {}),
}


def counted(group, folder, level, adaptation):
    """The bytes that a forward pass leaves on the device, and the matmuls of its backward pass."""
    from tests.gpu.simulated.hollow import hollow

    opened = ductile.open_model(str(folder), torch.bfloat16, random_seed=0, **adaptation)
    with hollow() as (device, _):
        model = ductile.shard(opened.module, group, weights=lambda *_: None, recompute=level)
        window, ids = ductile.Window(model), torch.full((1, TOKENS), 5)
        gc.collect()
        before, loss = device.now, ductile.CausalLoss(model)(ids, ids)
        gc.collect()
        kept = device.now - before
        with Watch(group.device) as watch:
            window.backward(loss, count=TOKENS - 1)
    return kept, watch.matmuls


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_manual_has_the_counts_of_one_more_layer(simulated_ranks, tmp_path, name):
    config, adaptation = MODELS[name]
    for layers in (2, 3):
        config(layers).save_pretrained(tmp_path / str(layers))
    cells = []
    for level in LEVELS:
        fewer, more = (simulated_ranks.run(1, counted, tmp_path / str(n), level, adaptation)[0] for n in (2, 3))
        cells.append(((more[0] - fewer[0]) / TOKENS / 1024, more[1] - fewer[1]))
    row = " | ".join([name, *(f"{kept:.0f} KiB, {matmuls - cells[0][1]}" for kept, matmuls in cells)])
    assert f"| {row} |" in (ROOT / "docs/memory.md").read_text().splitlines()
