"""The export of a model that was published in FP8, MXFP4 or INT4 is its floating twin, with the training in it."""

import shutil
from dataclasses import replace

import peft
import pytest
import torch

import ductile
from ductile import Lora
from tests.models.formats import scaled
from tests.models.formats.on_ranks import frozen_base, loaded
from tests.models.lora.on_ranks import run_and_save
from tests.models.reference import ROWS, files_in
from tests.support import packed, tiny
from tests.support.published import config_in, files_of, load_published, save_wrapper
from tests.support.runs import Runs, slow_except, train_here
from tests.support.toy import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")
# transformers decodes only whole blocks, and only compressed-tensors without zero points on experts.
WHOLE_BLOCKS = {
    "fp8 per tensor": {},
    "mxfp8": {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16},
    "fp4 experts": {
        "hidden_size": 96,
        "moe_intermediate_size": 96,
        "q_lora_rank": 24,
        "o_lora_rank": 12,
        "head_dim": 24,
    },
    "mxfp4": {},
    "int4": {},
    "compressed fp8 rows": {},
}


def exported_at_rate_0(alone, folder, model, lora):
    overrides = ["steps=1", "batch.step_rows=2", "optimizer.lr=0", *["lora={}"] * lora]
    assert isinstance(said := train_here(alone, Runs(None, folder, model).recipe, overrides), str), said
    return ductile.export(folder / "run", folder / "export", merge=lora)


def assert_is_the_twin(exported, twin):
    """The names and values, with no scale left, and no claim of quantisation. A step may turn a -0 into a +0."""
    ours, theirs = ({key: tensor + 0 for key, tensor in files_in(folder).items()} for folder in (exported, twin))
    assert_same_bits(ours, theirs)
    assert config_in(exported) == {key: value for key, value in config_in(twin).items() if key != "expert_dtype"}
    assert files_of(exported).keys() == {*files_of(twin), "README.md"}


@pytest.mark.parametrize(
    ("name", "lora"),
    slow_except(
        [("fp8 blocks", False), ("modelopt", True), ("int4", True)],
        [(name, lora) for name in scaled.FORMATS for lora in (False, True)],
    ),
)
def test_after_a_step_at_rate_0_the_export_is_the_twin_with_its_untrained_layers(alone, tmp_path, name, lora):
    folder, twin = scaled.folders(name)
    assert_is_the_twin(exported := exported_at_rate_0(alone, tmp_path, folder, lora), twin)
    load_published(exported)


def test_untrained_tensors_are_decoded_to_the_exports_dtype(alone, tmp_path):
    (folder, twin), key = scaled.folders("fp8 blocks"), f"{scaled.MTP}.self_attn.o_proj.weight"
    exported_at_rate_0(alone, tmp_path, folder, lora=False)
    narrow = files_in(ductile.export(tmp_path / "run", tmp_path / "narrow", torch.bfloat16))
    assert_same_bits({key: narrow[key]}, {key: files_in(twin)[key].bfloat16()})


def test_the_scales_of_a_quantised_kv_cache_are_left_out(alone, tmp_path):
    folder, twin = scaled.folders("compressed fp8")
    folder, key = shutil.copytree(folder, tmp_path / "model"), "model.layers.0.self_attn.k_scale"
    packed.edit_weights(folder, lambda held: held.update({key: torch.ones(1)}))
    packed.edit_config(
        folder, quantization_config=config_in(folder)["quantization_config"] | {"kv_cache_scheme": {"num_bits": 8}}
    )
    assert_is_the_twin(exported_at_rate_0(alone, tmp_path, folder, lora=False), twin)


def test_kimi_k2_is_read_as_deepseek_v3_and_keeps_its_own_config(alone, tmp_path):
    folder, twin = (shutil.copytree(source, tmp_path / source.name) for source in scaled.folders("int4"))
    for each in (folder, twin):
        packed.edit_config(each, model_type="kimi_k2", auto_map={"AutoConfig": "own.Config"})
        (each / "own.py").write_text("raise SystemExit('this file was run')\n")
    assert_is_the_twin(exported_at_rate_0(alone, tmp_path, folder, lora=False), twin)


@pytest.mark.parametrize(("name",), slow_except([("mxfp4",)], zip(WHOLE_BLOCKS)))
def test_transformers_loads_the_same_weights_and_peft_puts_an_adapter_on_them(alone, tmp_path, name):
    """Here transformers reads the published folder itself, which also checks the names of the tensors."""
    folder, _ = scaled.folders(name, **WHOLE_BLOCKS[name])
    stock = scaled.load_decoded(folder)
    expected = {key: parameter.detach().bfloat16() for key, parameter in stock.named_parameters()}
    assert_same_bits({key: tensor.bfloat16() for key, tensor in loaded(alone, folder).items()}, expected)

    loss = run_and_save(alone, folder, Lora(3), tmp_path, scramble=True)
    with torch.no_grad():
        assert tiny.mean_loss(stock, ROWS).item() != pytest.approx(loss, rel=1e-3)
        adapted = peft.PeftModel.from_pretrained(stock, ductile.export(tmp_path / "adapters", tmp_path / "adapter"))
        merged = load_published(ductile.export(tmp_path / "adapters", tmp_path / "merged", merge=True))
        assert tiny.mean_loss(merged, ROWS).item() == pytest.approx(loss, rel=1e-6)
        # transformers may round a decoded weight to the bf16 of its scale.
        assert tiny.mean_loss(adapted, ROWS).item() == pytest.approx(loss, rel=3e-4)
    assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict(), 4e-3)


@pytest.mark.parametrize("lora", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(("kind", "name"), [("qwen3_vl_moe", "fp8 blocks"), ("mistral3", "fp8 per tensor")])
def test_a_multimodal_model_is_decoded_with_its_towers(alone, tmp_path, kind, name, lora):
    """Qwen3-VL publishes its experts transposed."""
    source = save_wrapper(tmp_path / "source", kind)
    packed.edit_weights(
        source, lambda held: held.update({k: t.mT.contiguous() for k, t in held.items() if t.ndim == 3})
    )
    folder, twin = scaled.publish(source, tmp_path / "model", replace(scaled.FORMATS[name], kind=kind))
    expected = {key: parameter.detach() for key, parameter in load_published(twin).named_parameters()}
    found = frozen_base(alone, folder)[1] if lora else loaded(alone, folder)
    assert {key for key in expected if "language_model" in key and "down_proj" in key} <= found.keys()
    assert_same_bits(found, {key: expected[key] for key in found})
    assert_is_the_twin(exported_at_rate_0(alone, tmp_path, folder, lora), twin)
