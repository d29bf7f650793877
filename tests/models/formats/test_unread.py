"""Nothing in a model's or an adapter's files is ignored in silence."""

import dataclasses
import json
import shutil
import typing

import peft
import pytest
import torch

import ductile
from ductile import InputError, Lora
from ductile.models.lora import peft_fields
from ductile.recipe.parser import read_recipe
from ductile.training.job import Request
from ductile.training.prepare import prepare
from tests.models.lora.peft_files import save_peft
from tests.support import packed, tiny
from tests.support.runs import Runs, train_here

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
UP, EXPERT = "model.layers.1.mlp.up_proj", "model.layers.1.block_sparse_moe.experts.3.w1"
ONE = torch.ones(1)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny.save_mixture(tmp_path_factory.mktemp("mixtral"), "mixtral", **packed.AWQ_SIZES)


def edited(base, folder, tensors):
    """A dtype casts that key, and None removes it."""

    def change(held):
        for key, new in tensors.items():
            old = held.pop(key, None)
            if new is not None:
                held[key] = old.to(new) if isinstance(new, torch.dtype) else new.clone()

    packed.edit_weights(shutil.copytree(base, folder / "model"), change)
    return str(folder / "model")


@pytest.mark.parametrize("stem", [UP, EXPERT])
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"weight": torch.float8_e4m3fn, "weight_scale_inv": ONE}, "weight of .* is stored as float8_e4m3fn"),
        ({"weight": torch.float8_e4m3fn, "scale": ONE.to(torch.float8_e8m0fnu)}, "is stored as float8_e4m3fn"),
        ({"weight": torch.float8_e5m2}, "is stored as float8_e5m2"),
        ({"weight": torch.int8, "weight_scale": ONE}, "is stored as int8"),
        ({"weight": torch.uint32, "scales": ONE}, "is stored as uint32"),
        *(
            ({part: ONE}, f"would be used without .*{part}, which nothing reads")
            for part in (
                "weight_scale",
                "weight_scale_inv",
                "scale",
                "weight.absmax",
                "input_quantizer._pre_quant_scale",
            )
        ),
    ],
)
def test_a_weight_is_never_used_without_its_scale(llama, mixtral, stem, tensors, message, tmp_path):
    folder = edited(llama if stem == UP else mixtral, tmp_path, {f"{stem}.{k}": t for k, t in tensors.items()})
    with pytest.raises(InputError, match=message):
        ductile.open_model(folder)


def test_words_under_another_name_are_refused_as_quantised(llama, tmp_path):
    tensors = {f"{UP}.weight": None, f"{UP}.weight_packed": ONE.int(), f"{UP}.weight_scale": ONE}
    with pytest.raises(InputError, match=r"is quantised: .*up_proj.weight_packed"):
        ductile.open_model(edited(llama, tmp_path, tensors))


def test_nvidias_own_file_says_whether_the_weights_are_quantised(llama, tmp_path):
    folder, path = edited(llama, tmp_path, {}), tmp_path / "model" / "hf_quant_config.json"
    path.write_text(json.dumps({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}))
    assert ductile.open_model(folder).unread == ()
    path.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(InputError, match="quantised as ModelOpt's NVFP4"):
        ductile.open_model(folder)


@pytest.mark.parametrize("kind", ["awq", "nf4"])
def test_the_parts_of_a_packed_weight_count_as_read(mixtral, kind, tmp_path, caplog):
    base, _ = packed.publish(mixtral, tmp_path / "base", kind)
    assert ductile.open_model(str(base), lora=Lora()).unread == ()
    assert "does not read" not in caplog.text


def test_tensors_that_nothing_reads_are_named(alone, llama, tmp_path, caplog):
    keys = f"{UP}.bias", "model.layers.1.self_attn.k_proj.k_scale", "model.layers.2.mlp.up_proj.weight"
    keys += "tower.0.weight", "tower.0.weight_scale"
    folder = edited(llama, tmp_path, dict.fromkeys(keys, ONE))
    line = f"The model does not read 5 stored tensors of {folder}: {keys[0]}, {keys[1]}, model.layers.2.*, tower.*"
    assert ductile.open_model(folder).unread == keys
    assert caplog.messages.count(line) == 1
    assert train_here(alone, Runs(None, tmp_path, folder).recipe, ["steps=1"]).splitlines().count(line) == 1


def test_an_adapter_in_the_models_own_folder_is_named(llama, tmp_path, caplog):
    folder = edited(llama, tmp_path, {})
    ductile.open_model(save_peft(llama, folder, target_modules=["q_proj"]))
    assert "also holds a PEFT adapter" in caplog.text


def test_every_field_and_start_of_the_installed_peft_is_classified():
    known = [*peft_fields.READ, *peft_fields.FREE, *peft_fields.CHOICES, *peft_fields.VARIANTS]
    fields = dataclasses.fields(peft.LoraConfig)
    assert len(known) == len(set(known))
    assert {field.name for field in fields} - set(known) == set()
    assert {field.name for field in fields if field.metadata.get("is_lora_variant")} <= set(peft_fields.VARIANTS)
    _, starts = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])
    refused = (*peft_fields._BASE_CHANGING_STARTS, "mica")
    plain = {start for start in typing.get_args(starts) if not start.startswith(refused)}
    assert plain <= set(peft_fields.CHOICES["init_lora_weights"])


def test_only_known_settings_of_an_adapter_are_accepted(llama, tmp_path):
    adapter = save_peft(llama, tmp_path, target_modules=["q_proj"], init_lora_weights="mica")

    def open_with(**fields):
        packed.edit_config(adapter, "adapter_config.json", **fields)
        return ductile.open_model(str(llama), lora=Lora(adapter=str(adapter)))

    with pytest.raises(InputError, match="sets init_lora_weights to 'mica'"):
        open_with()
    for start in (True, "Gaussian", "eva", "orthogonal", "nora"):
        assert open_with(init_lora_weights=start, of_a_later_release=None).module.model.layers[
            0
        ].self_attn.q_proj.lora_A.shape == (3, 38)
    for key in ("of_a_later_release", "velora_config", "monteclora_config", "bias"):
        with pytest.raises(InputError, match=f"sets {key}"):
            open_with(**{key: {"scale": 2}})
        open_with(**{key: None})


def test_a_run_says_when_its_indexers_stay_random(alone, tmp_path):
    recipe = Runs(None, tmp_path, "examples/small-v4").recipe
    for factor in (0, 1):
        job = prepare(Request(read_recipe(recipe, ["init=random", f"indexer_loss={factor}"])), 1, alone.device)
        assert any("indexers stay random" in line for line in job.notices) == (not factor)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_name_a_file_outside_the_models_folder(llama, tmp_path, absolute):
    folder = shutil.copytree(llama, tmp_path / "model")
    outside = (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    index = {"weight_map": {"model.norm.weight": str(outside) if absolute else "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="is outside the model's folder"):
        ductile.open_model(str(folder))
