"""The trainer at sizes where every kernel runs many tiles, on all of a GPU's multiprocessors at once.

That is what shows a race, or a library that chooses its kernel by the layout. Triton's interpreter would take days
over these sizes, so without a GPU the same steps run at small ones.
"""

import random

import pytest
import torch

import ductile
from tests.gpu.runs import GpuRuns
from tests.support import tiny
from tests.support.toy import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

# No size but the heads' is a multiple of a tile.
LARGE = {"vocab_size": 5003, "hidden_size": 608, "intermediate_size": 1376, "moe_intermediate_size": 352}
LARGE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 1500}
SMALL = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 20}
SIZES = (LARGE if torch.cuda.is_available() else SMALL) | {"initializer_range": 0.02}
LENGTH, EXPERTS = SIZES["max_position_embeddings"], 19 if torch.cuda.is_available() else 5

COMMON = "precision=bf16", "steps=2", "batch.step_rows=4", f"data.max_length={LENGTH}", "optimizer.lr=1e-3"
RECIPES = {
    "dense": ("llama", ()),
    "packed": ("llama", ("data.pack=true", "optimizer.name=muon")),
    "mixture": ("qwen3_moe", ("moe.balance_loss=0.01",)),
    "lora": ("qwen3_moe", ("quantize=nf4", "lora={rank: 16}")),
}
OWNERS = {2: [0, 3, EXPERTS], 3: [0, 1, 1, EXPERTS]}


def runs_of(gpu_ranks, folder, kind, **settings):
    generator = random.Random(0)
    lengths = [LENGTH, *(generator.randint(2, LENGTH) for _ in range(19))]
    rows = [{"input_ids": generator.choices(range(3, SIZES["vocab_size"]), k=length)} for length in lengths]
    experts = {"num_experts": EXPERTS, "num_experts_per_tok": 4} if kind == "qwen3_moe" else {}
    model = tiny.save_model(folder / "model", kind, **SIZES | experts | settings)
    return GpuRuns(gpu_ranks, folder, model, rows), model, rows


@pytest.mark.parametrize("name", RECIPES)
def test_1_2_and_3_ranks_and_a_stop_give_the_same_bytes(gpu_ranks, tmp_path, name):
    kind, settings = RECIPES[name]
    runs, _, _ = runs_of(gpu_ranks, tmp_path, kind)

    def train(run, world, *free, stop=None):
        layout = [f"layout={{expert: all, owners: {OWNERS[world]}}}"] if kind == "qwen3_moe" and world > 1 else []
        return runs.train(run, world, *COMMON, *settings, *layout, *free, stop=stop)

    assert {"rms_norm", "cross_entropy"} <= train("unbroken", 1)
    train("moved", 3, "recompute=true", stop=6)
    train("moved", 2, "keep_gathered=false")
    assert ductile.diff(tmp_path / "moved", tmp_path / "unbroken") == []
    assert runs.metrics("moved") == runs.metrics("unbroken")


@pytest.mark.parametrize("exact", ["true", "false"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_gradients_equal_those_of_transformers_in_fp32(gpu_ranks, tmp_path, kind, exact):
    """Each token visits every expert, because in bf16 a router would choose others for some."""
    experts = {"num_experts": 4} if kind == "qwen3_moe" else {}
    runs, model, rows = runs_of(gpu_ranks, tmp_path, kind, **experts)
    runs.train("run", 2, *COMMON, "data.shuffle=false", f"exact={exact}", stop=2)
    weight = ductile.Checkpoint(tmp_path / "run").manifest.window.totals.weight
    pending = {name: total / weight for name, total in runs.tensors("run", "window/").items()}
    assert_close(pending, tiny.gradients(tiny.load_model(model), rows[:2])[1], 0.05)
