"""`ductile train` on the real SmolLM2-135M and the example speeches, through the GPU's kernels."""

import json
from unittest import mock

import pytest

from ductile import InputError
from ductile.models.description import find_model
from ductile.recipe.parser import read_recipe
from tests.gpu.runs import DENSE, noting_kernels
from tests.support.paths import ROOT
from tests.support.runs import train_here

RECIPE = ROOT / "examples/speeches.yaml"
DEADLINE_SECONDS = 3000


def train_on_gpu(group, overrides):
    from ductile.kernels.gpu import tables

    # The interpreter pays by the block, and would take an hour a step over 135M weights. No result depends on the size.
    with mock.patch.object(tables, "BLOCK", 2**16 if group.device.type == "sim" else tables.BLOCK):
        return noting_kernels(group, train_here, RECIPE, overrides)


def shortened(folder):
    """Three steps of one short row each, and after each the loss on the start of a held-out speech."""
    recipe = read_recipe(RECIPE)
    speech = json.loads((ROOT / recipe.data.eval).read_text().splitlines()[0])["text"]
    (folder / "eval.jsonl").write_text(json.dumps({"text": speech[:500]}))
    data = f"data={{train: {ROOT / recipe.data.train}, eval: {folder / 'eval.jsonl'}, max_length: 128}}"
    return data, "steps=3", "batch.step_rows=1", "logging.eval_every_steps=1", "threads=1"


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.timeout(2 * DEADLINE_SECONDS)
def test_smollm2_learns_the_speeches_as_on_the_cpu(gpu_ranks, ranks, tmp_path, monkeypatch):
    try:
        find_model(read_recipe(RECIPE).model)
    except InputError as error:
        pytest.skip(f"needs the model: {error}")
    for pool in (gpu_ranks, ranks):
        monkeypatch.setattr(pool, "deadline_seconds", DEADLINE_SECONDS)
    settings = shortened(tmp_path)

    ((said, kernels),) = gpu_ranks.run(1, train_on_gpu, (*settings, f"output={tmp_path / 'gpu'}", "precision=bf16"))
    assert "Finished 3 steps" in said
    kernels.assert_all_passed()
    assert kernels.launched >= DENSE
    # In bf16 too. A first step is smaller than most weights' last bit there, so fp32's loss falls sooner.
    (said,) = ranks.run(1, train_here, RECIPE, (*settings, f"output={tmp_path / 'cpu'}", "precision=bf16"))
    assert "Finished 3 steps" in said

    gpu, cpu = metrics(tmp_path / "gpu"), metrics(tmp_path / "cpu")
    for ours, reference in zip(gpu, cpu, strict=True):
        print({key: (ours[key], reference[key]) for key in ("loss", "eval_loss", "grad_norm")})
        assert (ours["loss"], ours["eval_loss"]) == pytest.approx((reference["loss"], reference["eval_loss"]), rel=1e-2)
        assert ours["grad_norm"] == pytest.approx(reference["grad_norm"], rel=5e-2)
    assert gpu[-1]["eval_loss"] < gpu[0]["eval_loss"] - 0.03
