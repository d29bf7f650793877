"""The recipe's `config`."""

import json
import shutil

import pytest
import torch
import transformers

import ductile
from ductile import InputError
from ductile.models.description import Description
from ductile.models.source.overrides import with_config
from ductile.recipe.parser import read_recipe
from tests.support import tiny
from tests.support.published import config_in
from tests.support.runs import Runs, assert_same_run

OLD = {"model_type": "qwen2", "max_position_embeddings": 64, "rope_theta": 5e5, "rope_scaling": None}
NEW = {"model_type": "qwen2", "max_position_embeddings": 64, "rope_parameters": {"rope_theta": 5e5}}
WRAPPED = {"model_type": "mistral3", "text_config": NEW}
FLAT = OLD | {"model_type": "qwen2_5_vl"}
GEMMA = {"model_type": "gemma3_text", "rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e5, "original_max_position_embeddings": 64}


def described(fields):
    return Description("mine", {"config.json": json.dumps(fields).encode()})


@pytest.fixture
def overridden(tmp_path):
    """The description of a config.json with overrides, as they are typed on the command line."""
    recipe = Runs(None, tmp_path, "mine").recipe
    return lambda fields, *typed: with_config(described(fields), read_recipe(recipe, typed).config)


@pytest.mark.parametrize("fields", [OLD, NEW, WRAPPED, FLAT])
@pytest.mark.parametrize(
    "typed", ["rope_scaling={type: yarn, factor: 4}", "rope_parameters={rope_type: yarn, factor: 4.}"]
)
def test_rope_scaling_in_either_spelling_keeps_the_models_base_and_trained_length(overridden, fields, typed):
    changed = overridden(fields, "config.max_position_embeddings=256", f"config.{typed}")
    config = changed.config().get_text_config()
    assert config.rope_parameters.items() >= YARN.items() and config.max_position_embeddings == 256
    assert json.loads(changed.files["config.json"]).keys() == fields.keys()
    assert {name: json.loads(data) for name, data in with_config(changed, {}).files.items()} == {"config.json": fields}


def test_keys_are_found_under_their_other_names_and_in_their_own_types(overridden):
    assert overridden(NEW, "config.rope_theta=1e6").config().rope_parameters["rope_theta"] == 1e6
    assert overridden(NEW | {"rope_parameters": YARN}, "config.rope_scaling=null").config().rope_parameters == {
        "rope_type": "default",
        "rope_theta": 5e5,
    }
    rope = overridden(GEMMA, "config.rope_parameters.full_attention.factor=16").config().rope_parameters
    assert (rope["full_attention"]["factor"], rope["full_attention"]["rope_theta"]) == (16, 5e5)
    assert "factor" not in rope["sliding_attention"]
    fields = json.loads(
        overridden({"model_type": "gpt2"}, "config={hidden_size: 1.2e2, attn_pdrop: 0}").files["config.json"]
    )
    assert json.dumps(fields) == '{"model_type": "gpt2", "n_embd": 120, "attn_pdrop": 0.0}'
    assert overridden(WRAPPED, "config.text_config.attention_dropout=.5").config().text_config.attention_dropout == 0.5


@pytest.mark.parametrize(
    ("fields", "typed", "message"),
    [
        (NEW, "atention_dropout=0.1", "unknown key config.atention_dropout: .* Did you mean attention_dropout"),
        (WRAPPED, "text_config.hiden_act=relu", "unknown key config.text_config.hiden_act"),
        (NEW, "rope_scaling={type: yarn, factr: 4}", "unknown key config.rope_scaling.factr. Did you mean factor"),
        (NEW, "rope_scaling={type: yran, factor: 4}", "the rope_type is one of .*yarn"),
        (NEW, "rope_scaling.factor=4", "has no effect without a rope_type"),
        (NEW, "rope_scaling=4", "must hold keys and values"),
        (GEMMA, "rope_theta=1e6", "give its settings under .*config.rope_parameters.full_attention"),
        (NEW, "sliding_window=16", "config.sliding_window has no effect: transformers makes it None"),
        (NEW, "attention_dropout=some", "with the recipe's `config`, .*attention_dropout"),
        (NEW, "dtype=bfloat16", "cannot be overridden. Use `precision`"),
    ],
)
def test_an_override_that_would_not_do_what_it_says_is_refused(overridden, fields, typed, message):
    with pytest.raises(InputError, match=message):
        overridden(fields, f"config.{typed}")


def test_a_run_trains_with_its_overrides_on_any_layout_and_exports_them(ranks, llama, tmp_path):
    runs = Runs(ranks, tmp_path, shutil.copytree(llama, tmp_path / "model"), tiny.random_rows(4))
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    settings = "steps=2", "batch.step_rows=4", "config={attention_dropout: 0, rope_scaling: {type: linear, factor: 4}}"
    runs.train("unbroken", 1, *settings)
    stock = transformers.AutoModelForCausalLM.from_pretrained(llama, rope_parameters=rope)
    with torch.no_grad():
        expected, plain = (
            tiny.mean_loss(model, tiny.random_rows(4)).item() for model in (stock, tiny.load_model(llama))
        )
    assert runs.metrics("unbroken")[0]["loss"] == pytest.approx(expected, rel=1e-6) != plain

    runs.train("moved", 2, *settings, stop=5)
    runs.train("moved", 3, *settings)
    assert_same_run(runs, "moved")
    exported = ductile.export(tmp_path / "moved", tmp_path / "export")
    assert config_in(exported) == config_in(llama) | {"attention_dropout": 0, "rope_parameters": rope}

    shutil.rmtree(tmp_path / "model")
    later = "steps=3", "config.rms_norm_eps=1e-3"
    with pytest.raises(InputError, match=r"config was .* and is now .*rms_norm_eps.* --accept-changes"):
        runs.train("moved", 1, *later)
    with pytest.raises(InputError, match="shape"):
        runs.train("moved", 1, "steps=3", "config.intermediate_size=30", accept=True)
    runs.train("moved", 1, *later, accept=True)
    assert config_in(ductile.export(tmp_path / "moved", tmp_path / "later")) == config_in(llama) | {
        "rms_norm_eps": 1e-3
    }


def test_a_plan_is_of_the_overridden_model(runs, command):
    plans = [command("plan", runs.recipe, "--ranks", 1, "--json", *more)[1] for more in ([], ["config.vocab_size=111"])]
    before, after = (json.loads(plan)["parameters"] for plan in plans)
    assert after - before == 10 * tiny.SIZES["hidden_size"]


def test_an_adapter_brings_the_config_that_its_base_needs(runs, llama, caplog):
    runs.train("run", 1, "steps=1", "lora={}", "config.rope_theta=50")
    adapter = ductile.export(runs.folder / "run", runs.folder / "adapter")
    merged = ductile.export(runs.folder / "run", runs.folder / "merged", merge=True)
    for path in (adapter / "base_config.json", merged):
        assert transformers.AutoConfig.from_pretrained(path).rope_parameters["rope_theta"] == 50
    assert "base_config.json" in caplog.text and "base_config.json" in (adapter / "README.md").read_text()
