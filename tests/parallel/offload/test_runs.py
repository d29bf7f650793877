"""The real trainer with its state in host memory, at a level that changes inside a window."""

import pytest
import torch

import ductile
from tests.gpu.runs import GpuRuns
from tests.objectives.jobs import CASES
from tests.support import tiny
from tests.support.runs import assert_same_run, layout

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
COMMON = "steps=2", "batch.step_rows=2", "optimizer.lr=2e-3", "precision=bf16", "checkpoint.every_steps=1"
# The model, the ranks, the settings of both runs, and the layout of the run that offloads.
RUNS = {
    "dense, Muon, evaluated": ("llama", 1, ("optimizer.name=muon", "data.holdout=2", "logging.eval_every_steps=1"), ()),
    "nf4 and lora, owners": ("qwen3_moe", 2, ("lora={rank: 4}", "quantize=nf4"), (layout(2, [0, 3, 5]),)),
    "tensor ranks": ("llama", 2, ("layout.tensor=2",), ()),
    "context ranks, fixed sums": ("llama", 2, ("layout.context=2", "sums=fixed"), ()),
    "a frozen model": ("llama", 1, ("objective={name: dpo}",), ()),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_changes_its_level_has_the_bytes_of_one_without_offload(gpu_ranks, tmp_path, name):
    kind, world, settings, moved = RUNS[name]
    save = tiny.save_mixture if kind in tiny.MIXTURES else tiny.save_model
    rows = CASES["dpo"].data(4) if name == "a frozen model" else None
    runs = GpuRuns(gpu_ranks, tmp_path, save(tmp_path / "model", kind, **SIZES), rows)
    settings = *COMMON, *settings
    runs.train("unbroken", 1 if moved else world, *settings, "offload=none")
    runs.train("moved", world, *settings, *moved, "offload=all", "recompute=true", stop=3)
    runs.train("moved", world, *settings, *moved, "offload=optimizer")
    assert_same_run(runs, "moved")


def generated(group, folder, level):
    opened = ductile.open_model(str(folder), torch.bfloat16)
    model = ductile.shard(opened.module, group, weights=opened.weights, storage_dtype=torch.float32, offload=level)
    return ductile.generate(model, [[5, 6, 7], [8, 9]], ductile.Sampling(3), micro_rows=2)


def test_generation_gives_the_same_tokens(gpu_ranks, tmp_path):
    folder = tiny.save_model(tmp_path, "llama", **SIZES)
    first, *others = (gpu_ranks.run(1, generated, folder, level) for level in ("none", "optimizer", "all"))
    assert others == [first, first]
