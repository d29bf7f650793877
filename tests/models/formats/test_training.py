"""Runs on models that were published in FP8, MXFP4 and INT4."""

import json
import shutil

import pytest

import ductile
from ductile import InputError
from tests.gpu.runs import GpuRuns
from tests.models.formats import scaled
from tests.models.formats.on_ranks import loaded
from tests.models.reference import files_in
from tests.support import packed
from tests.support.runs import Runs, assert_same_run, layout, slow_except
from tests.support.toy import assert_same_bits

LORA = "lora={rank: 3, targets: all}"
SHORT = "steps=2", "batch.step_rows=3"
MAIN = ["fp8 blocks", "fp4 experts", "mxfp4", "int4 zeros", "modelopt"]


@pytest.mark.parametrize(
    ("name", "lora", "precision"),
    slow_except(
        [("mxfp4", True, "bf16"), ("fp8 blocks", False, "fp32")],
        [(name, lora, precision) for name in MAIN for lora, precision in ((True, "bf16"), (False, "fp32"))],
    ),
)
def test_a_run_that_moves_to_uneven_owners_has_the_bits_of_one_rank(ranks, tmp_path, name, lora, precision):
    """For full training, that one rank trains the floating twin."""
    folder, twin = scaled.folders(name)
    runs, settings = Runs(ranks, tmp_path, folder), (*SHORT, f"precision={precision}", *[LORA] * lora)
    runs.train("unbroken", 1, *settings, f"model={folder if lora else twin}")
    runs.train("moved", 2, *settings, layout(2, [0, 4, 5]), stop=4)
    assert ductile.diff(ductile.reshard(tmp_path / "moved", tmp_path / "resharded", 4), tmp_path / "moved") == []
    runs.train("moved", 3, *settings, layout(3, [0, 1, 1, 5]), "recompute=true")
    assert_same_run(runs, "moved")


@pytest.mark.parametrize(("name",), slow_except([("int4",)], zip([*MAIN, "int4"])))
def test_lora_on_the_stored_base_equals_lora_on_its_floating_twin(ranks, tmp_path, name):
    folder, twin = scaled.folders(name)
    runs = Runs(ranks, tmp_path, folder)
    said = runs.train("stored", 1, *SHORT, LORA)
    runs.train("twin", 1, *SHORT, LORA, f"model={twin}")
    assert any(f"{label}: " in said for label in ("FP8", "MXFP4", "INT4"))
    for ours, theirs in zip(runs.metrics("stored"), runs.metrics("twin"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-5)


@pytest.mark.slow
def test_a_teacher_is_decoded_from_its_stored_form(ranks, llama, tmp_path):
    runs = Runs(ranks, tmp_path, llama)
    for name, teacher in zip(("stored", "twin"), scaled.folders("mxfp4"), strict=True):
        runs.train(name, 2, *SHORT, f"objective={{name: distill, teacher: {teacher}}}")
    assert runs.metrics("stored")[-1]["loss"] == pytest.approx(runs.metrics("twin")[-1]["loss"], rel=1e-5)


@pytest.mark.slow
def test_tensor_parallel_ranks_take_their_slices_of_a_stored_matrix(ranks, tmp_path):
    folder, _ = scaled.folders("compressed fp8 blocks", num_key_value_heads=2)
    runs = Runs(ranks, tmp_path, folder)
    runs.train("whole", 1, *SHORT, LORA)
    runs.train("split", 2, *SHORT, LORA, "layout.tensor=2")
    for ours, theirs in zip(runs.metrics("split"), runs.metrics("whole"), strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_a_lora_run_refuses_a_base_with_another_scale(ranks, tmp_path):
    runs = Runs(ranks, tmp_path, folder := shutil.copytree(scaled.folders("mxfp4")[0], tmp_path / "model"))
    runs.train("run", 1, *SHORT, LORA, stop=1)
    packed.edit_weights(folder, lambda held: held["model.layers.1.mlp.experts.down_proj_scales"][4, 0, 0].add_(1))
    with pytest.raises(InputError, match="trained on another base"):
        runs.train("run", 2, *SHORT, LORA, accept=True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("compressed fp8 blocks", True), ("mxfp4", True), ("mxfp4", False)])
def test_on_gpus_uneven_owners_give_the_same_bits_and_the_loss_of_the_twin(gpu_ranks, ranks, tmp_path, name, lora):
    folder, twin = scaled.folders(name, num_hidden_layers=1)
    runs, settings = GpuRuns(gpu_ranks, tmp_path, folder), ("steps=1", "batch.step_rows=2", *[LORA] * lora)
    assert "_grouped_matmul" in runs.train("unbroken", 1, *settings)
    runs.train("owners", 2, *settings, layout(2, [0, 4, 5]))
    assert_same_run(runs, "owners")
    Runs(ranks, tmp_path, twin).train("twin", 1, *settings)
    ours, theirs = runs.metrics("owners")[0], runs.metrics("twin")[0]
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)


def planned_state(command, runs, *overrides):
    code, out, error = command("plan", runs.recipe, "--ranks", 1, "--json", *overrides)
    assert code == 0, error
    return json.loads(out)["layout"]["state"]


@pytest.mark.parametrize("name", ["mxfp4", "int4", "int4 zeros", "compressed fp8 blocks"])
def test_the_plan_has_the_size_of_the_stored_base(command, tmp_path, name):
    folder, twin = scaled.folders(name)
    runs = Runs(None, tmp_path, folder)
    stored, floating = (ductile.open_model(str(f), lora=ductile.Lora()).module.parameters() for f in (folder, twin))
    saving = sum(parameter.nbytes for parameter in floating) - sum(parameter.nbytes for parameter in stored)
    of_twin = planned_state(command, runs, "lora={}", f"model={twin}")
    assert of_twin - planned_state(command, runs, "lora={}") == pytest.approx(saving) and saving > 0
    assert planned_state(command, runs, "lora={}", "init=random") == of_twin


def test_a_module_that_is_trained_in_full_beside_the_adapters_is_decoded(alone, command, tmp_path):
    (folder, twin), name = scaled.folders("compressed fp8 blocks"), "model.layers.0.self_attn.o_proj.weight"
    lora = ductile.Lora(targets=["q_proj"], train=["o_proj"])
    assert_same_bits({name: loaded(alone, folder, lora=lora)[name]}, {name: files_in(twin)[name]})
    runs, keys = Runs(None, tmp_path, folder), "lora.targets=q_proj"
    assert planned_state(command, runs, keys, "lora.train=[o_proj]") > planned_state(command, runs, keys)


@pytest.mark.parametrize("method", ["awq", "quark"])
def test_a_plan_and_random_weights_take_any_config(ranks, command, llama, tmp_path, method):
    (folder := tmp_path / "model").mkdir()
    shutil.copy(llama / "config.json", folder)
    packed.edit_config(folder, quantization_config={"quant_method": method})
    runs = Runs(ranks, tmp_path, folder)
    assert planned_state(command, runs) == planned_state(command, runs, f"model={llama}")
    runs.train("run", 1, "init=random", "steps=1", "batch.step_rows=1")
    exported = ductile.export(tmp_path / "run", tmp_path / "exported")
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())
