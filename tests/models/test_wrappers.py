"""Training the language model of a multimodal model."""

import peft
import pytest
import torch

import ductile
from ductile import InputError, Lora
from tests.models.lora.on_ranks import run_and_save
from tests.models.reference import ROWS, files_in, gradients
from tests.support import tiny
from tests.support.published import load_published, save_wrapper
from tests.support.runs import Runs, assert_same_run, layout, train_here
from tests.support.toy import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")


@pytest.mark.parametrize("kind", ["mistral3", "qwen3_vl_moe"])
def test_gradients_equal_the_published_classs_and_the_towers_take_no_memory(alone, kind, tmp_path):
    folder = save_wrapper(tmp_path, kind)
    expected_loss, expected = tiny.gradients(load_published(folder), ROWS)
    loss, actual = gradients(alone, folder, recompute=True)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(actual, expected, 1e-5)
    assert not any(".vis" in name for name, _ in ductile.open_model(str(folder)).module.named_parameters())


def test_a_wrapped_mixture_has_the_same_bits_and_the_same_export_on_any_layout(ranks, tmp_path):
    runs = Runs(ranks, tmp_path, save_wrapper(tmp_path / "model", "qwen3_vl_moe"))
    settings = "steps=2", "data.pack=true", "data.max_length=24", "batch.step_rows=4"
    runs.train("unbroken", 1, *settings)
    runs.train("moved", 3, *settings, layout(3, [0, 1, 1, 5]), stop=5)
    runs.train("moved", 2, *settings)
    assert_same_run(runs, "moved")
    assert_same_bits(*(files_in(ductile.export(tmp_path / n, tmp_path / f"{n}-export")) for n in ("moved", "unbroken")))


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "qwen3_5", "llama4"])
def test_an_adapter_loads_in_peft_on_the_published_class_and_back_here(alone, kind, tmp_path):
    base = save_wrapper(tmp_path / "base", kind)
    lora = [Lora(2, targets=["attention"]), Lora(3, 5.0, targets=["o_proj", "lm_head"]), Lora(4, targets=["down_proj"])]
    loss = run_and_save(alone, base, lora, tmp_path, scramble=True)
    adapter = ductile.export(tmp_path / "adapters", tmp_path / "adapter")
    models = [peft.PeftModel.from_pretrained(load_published(base), adapter)]
    models += [load_published(ductile.export(tmp_path / "adapters", tmp_path / "merged", merge=True))]
    if kind == "qwen3_5":  # for which AutoModelForCausalLM builds only the language model
        inner = ductile.export(tmp_path / "adapters", tmp_path / "inner", trained_only=True)
        models.append(peft.PeftModel.from_pretrained(tiny.load_model(base), inner))
    with torch.no_grad():
        assert tiny.mean_loss(load_published(base), ROWS).item() != pytest.approx(loss, rel=1e-4)
        assert [tiny.mean_loss(model, ROWS).item() for model in models] == pytest.approx([loss] * len(models), rel=1e-6)
    assert run_and_save(alone, base, Lora(adapter=str(adapter)), tmp_path / "again") == pytest.approx(loss, rel=1e-6)


def test_packing_is_refused_for_a_hybrid_model(alone, tmp_path):
    recipe = Runs(None, tmp_path, save_wrapper(tmp_path / "model", "qwen3_5")).recipe
    error = train_here(alone, recipe, ["data.pack=true", "data.max_length=24"])
    assert isinstance(error, InputError) and "qwen3_5_text model lets one change the next" in str(error)


@pytest.mark.parametrize(
    ("kind", "message"), [("blip", "cannot be trained on text alone: .*pixel_values"), ("florence2", "no causal")]
)
def test_a_model_that_needs_an_image_or_an_encoder_is_refused(kind, message, tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    with pytest.raises(InputError, match=message):
        ductile.open_model(str(tmp_path), random_seed=0)
