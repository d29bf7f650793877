"""The objectives and generation with the GPU's kernels: the same bytes on any layout, and the losses of a CPU."""

import json

import pytest
import torch

import ductile
from tests.gpu.runs import GpuRuns
from tests.objectives import reference
from tests.objectives.jobs import CASES
from tests.support import tiny
from tests.support.runs import Runs, assert_same_run

SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("dpo", ()),
        *(
            pytest.param(name, more, marks=[pytest.mark.slow, pytest.mark.timeout(900)])
            for name, more in [("dpo", ("lora={rank: 4}", "quantize=nf4")), ("reward", ()), ("distill", ())]
        ),
    ],
)
def test_an_objective_has_the_same_bytes_on_any_ranks(gpu_ranks, ranks, tmp_path, name, more):
    case, model = CASES[name], tiny.save_model(tmp_path / "model", "llama", **SIZES)
    keys = {"name": case.name, **case.keys}
    if name == "distill":
        keys["teacher"] = str(tiny.save_model(tmp_path / "teacher", "qwen3", **SIZES))
    settings = f"objective={json.dumps(keys)}", "steps=2", "batch.step_rows=2", "optimizer.lr=2e-3", *more
    runs = GpuRuns(gpu_ranks, tmp_path, model, case.data(4))
    assert {"attention", "rms_norm", "adamw"} <= runs.train("unbroken", 1, *settings, "precision=bf16")
    runs.train("moved", 2, *settings, "precision=bf16", stop=3)
    runs.train("moved", 3 if more else 2, *settings, "precision=bf16")
    assert_same_run(runs, "moved")

    Runs(ranks, tmp_path, model, case.data(4)).train("cpu", 1, *settings)
    for ours, theirs in zip(runs.metrics("moved"), runs.metrics("cpu"), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.03)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.05)


def generated(group, folder, prompts):
    opened = ductile.open_model(str(folder), torch.bfloat16)
    model = ductile.shard(opened.module, group, weights=opened.weights)
    return ductile.generate(model, prompts, ductile.Sampling(4), micro_rows=2)


def test_generation_is_the_same_on_any_ranks_and_takes_likely_tokens(gpu_ranks, tmp_path):
    folder, prompts = tiny.save_model(tmp_path, "llama", **SIZES), [[5, 6, 7], [8, 9], [10, 11, 12, 13]]
    (alone,) = gpu_ranks.run(1, generated, folder, prompts)
    assert gpu_ranks.run(2, generated, folder, prompts) == [alone] * 2
    for prompt, answer in zip(prompts, alone, strict=True):
        logits = reference.logits_of(tiny.load_model(folder), prompt + answer)[len(prompt) - 1 : -1]
        assert (logits.max(dim=1).values - logits[range(4), answer]).max() < 0.05
