"""Runs whose level of recompute changes inside a window, beside a run that never recomputes."""

import pytest

from tests.gpu.runs import GpuRuns
from tests.support import tiny
from tests.support.runs import HEADS, Runs, assert_same_run, layout, slow_except

SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_key_value_heads": 2}
CASES = [(kind, optimizer) for kind in ("dense", "mixture") for optimizer in ("adamw", "muon")]


def save(folder, kind, **config):
    if kind == "dense":
        return tiny.save_model(folder / "model", "llama", **config)
    return tiny.save_mixture(folder / "model", "qwen3_moe", **config)


def change_levels_in_a_window(runs, *settings, worlds=(1, 2, 3, 1), owners=False):
    """Four microbatches a step, so that the first window sees three levels, and the second another two."""
    settings = "steps=2", "batch.step_rows=4", *settings
    runs.train("unbroken", worlds[0], *settings, "recompute=false")
    for world, level, stop in zip(worlds[1:], ("selective", "offload", "true"), (1, 2, 3), strict=True):
        runs.train("moved", world, *settings, f"recompute={level}", *[layout(world)] * owners, stop=stop)
    runs.train("moved", worlds[0], *settings, "recompute=selective")
    assert_same_run(runs, "moved")


@pytest.mark.parametrize(("kind", "optimizer"), slow_except([("mixture", "muon")], CASES))
def test_on_cpus_with_dropout_idle_ranks_owners_and_a_balancing_loss(ranks, tmp_path, kind, optimizer):
    runs, mixed = Runs(ranks, tmp_path, save(tmp_path, kind, attention_dropout=0.1)), kind == "mixture"
    settings = f"optimizer.name={optimizer}", "precision=bf16", *["moe.balance_loss=0.1"] * mixed
    change_levels_in_a_window(runs, *settings, owners=mixed)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "optimizer"), CASES)
def test_on_gpus(gpu_ranks, tmp_path, kind, optimizer):
    """Attention with dropout is the plain form, which draws from the GPU's generator."""
    dropout = 0.1 * ((kind, optimizer) == ("dense", "muon"))
    runs = GpuRuns(gpu_ranks, tmp_path, save(tmp_path, kind, **SMALL, attention_dropout=dropout))
    settings = f"optimizer.name={optimizer}", "precision=bf16"
    change_levels_in_a_window(runs, *settings, worlds=(1, 2, 2, 1), owners=kind == "mixture")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "mixture"])
@pytest.mark.parametrize("sharing", ["tensor", "context"])
def test_on_ranks_that_share_a_microbatch(ranks, tmp_path, kind, sharing):
    runs = Runs(ranks, tmp_path, save(tmp_path, kind, **HEADS, hidden_size=24))
    change_levels_in_a_window(runs, f"layout.{sharing}=2", "precision=bf16", worlds=(2, 4, 2, 2))
