"""A quantised model that cannot be decoded gets one message, which names the tensor."""

import json
import math
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ductile
from ductile import InputError, Lora
from ductile.models.formats.schemes import scheme_of
from tests.models.formats import scaled
from tests.models.formats.on_ranks import loaded
from tests.support import packed
from tests.support.runs import Runs

EXPERT, STACK = "model.layers.1.mlp.experts.3.up_proj", "model.layers.1.mlp.experts.down_proj"
SCALE = f"{EXPERT}.weight_scale_inv"


def edited(name, folder, key, change):
    """A copy of the published model. `change` gets the tensor, if there is one, and returns None to remove it."""

    def edit(held):
        if (new := change(held.pop(key, None))) is not None:
            held[key] = new.contiguous()

    packed.edit_weights(folder := shutil.copytree(scaled.folders(name)[0], folder / "model"), edit)
    return folder


def with_last(value):
    def change(tensor):
        tensor.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("fp8 blocks", SCALE, lambda _: None, "is missing"),
        ("fp8 blocks", SCALE, lambda t: t.T, r"is float32 \[4, 3\], and must be \[3, 4\] for blocks of 8 x 12"),
        ("fp8 blocks", SCALE, lambda t: t[0, 0], r"must be \[3, 4\]"),
        ("fp8 blocks", SCALE, lambda t: t.int(), "must be fp32, bf16, fp16 or E8M0"),
        ("fp8 blocks", f"{EXPERT}.weight_scale", lambda _: torch.ones(3, 4), "has two scales"),
        ("fp8 blocks", f"{EXPERT}.weight", lambda t: t.flatten(), "must be a matrix"),
        ("fp8 blocks", f"{EXPERT}.weight", lambda t: t.float(), "would be used without"),
        ("fp8 blocks", f"{scaled.MTP}.self_attn.o_proj.weight_scale_inv", lambda _: None, "is missing"),
        ("mxfp4", f"{STACK}_scales", lambda _: None, "is missing"),
        ("mxfp4", f"{STACK}_scales", lambda t: t[1:], r"must be \[5, 64, 3\]"),
        ("mxfp4", f"{STACK}_blocks", lambda t: t.flatten(2), "must be uint8"),
        ("mxfp4", STACK, lambda _: torch.ones(5, 96, 64), "stores one weight twice"),
        ("modelopt", f"{STACK}_weight_scale", lambda _: torch.ones(4), "must be"),
        ("int4 zeros", f"{EXPERT}.weight_scale", lambda t: t[:, 1:], r"must be \[20, 9\] for blocks of 1 x 4"),
        ("int4 zeros", f"{EXPERT}.weight_shape", lambda _: None, "is missing"),
        ("int4 zeros", f"{EXPERT}.weight_shape", lambda t: t + 8, "says"),
        ("int4 zeros", f"{EXPERT}.weight_zero_point", lambda _: None, "is missing"),
        ("int4 zeros", f"{EXPERT}.weight_zero_point", lambda t: t.T, r"must be int32 \[3, 9\]"),
        ("int4", f"{EXPERT}.weight_zero_point", lambda _: torch.ones(3, 9).int(), "not supported"),
        ("int4", f"{EXPERT}.weight_g_idx", lambda _: torch.arange(36), "not supported"),
        ("int4", f"{EXPERT}.weight_packed", lambda t: t.view(torch.uint8), "which its config does not describe"),
    ],
)
def test_a_missing_or_misshapen_part_is_named(name, key, change, message, tmp_path):
    with pytest.raises(InputError, match=message) as refusal:
        ductile.open_model(str(edited(name, tmp_path, key, change)))
    assert key in str(refusal.value)


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("fp8 blocks", SCALE, math.inf), ("fp8 blocks", f"{EXPERT}.weight", 0xFF), ("mxfp4", f"{STACK}_scales", 0xFF)],
)
def test_a_value_that_is_not_finite_is_named(alone, name, key, value, lora, tmp_path):
    with pytest.raises(InputError, match=f"{key} holds an infinity or a NaN"):
        loaded(alone, edited(name, tmp_path, key, with_last(value)), lora=lora)


@pytest.mark.parametrize("change", [lambda _: None, with_last(math.nan)], ids=["missing", "nan"])
def test_all_ranks_refuse_together_before_anything_is_written(ranks, change, tmp_path):
    with pytest.raises(InputError, match=SCALE):
        Runs(ranks, tmp_path, edited("fp8 blocks", tmp_path, SCALE, change)).train("run", 3)
    assert not (tmp_path / "run").exists()


def int4_with(**weights):
    settings = json.loads(json.dumps(scaled.FORMATS["int4"].settings))
    settings["config_groups"]["group_0"]["weights"] |= weights
    return settings


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "quark"}, "quark"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"fp8 with blocks of \[128\]"),
        (int4_with(num_bits=3), "compressed-tensors' int3 in the pack-quantized format"),
        (int4_with(strategy="tensor_group"), ".*, with the strategy tensor_group"),
        (int4_with() | {"transform_config": {"config_groups": {}}}, "compressed-tensors with a transform_config"),
        (int4_with() | {"config_groups": ["W4A16"]}, "compressed-tensors with malformed settings.*"),
    ],
)
def test_an_unknown_scheme_is_refused_unless_the_weights_are_random(settings, name, tmp_path):
    folder = shutil.copytree(scaled.folders("int4")[0], tmp_path / "model")
    packed.edit_config(folder, quantization_config=settings)
    with pytest.raises(InputError, match=rf"quantised as {name}, so model\.layers\S+weight_packed cannot be decoded"):
        ductile.open_model(str(folder))
    assert all(p.is_floating_point() for p in ductile.open_model(str(folder), random_seed=0).module.parameters())


_WORDS = st.sampled_from(["Linear", "re:(", "group", "block", "int", "pack-quantized", "FP8_PB_WO", "fp4", "nf4"])
_KEYS = st.sampled_from(["weight_block_size", "config_groups", "quant_algo", "ignore", "sparsity_config", "format"])
_KEYS |= st.sampled_from(["weights", "targets", "strategy", "group_size", "block_structure", "num_bits"])
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 8) | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=4),
    max_leaves=6,
)


@given(st.sampled_from([*scaled.FORMATS.values()]), st.dictionaries(_KEYS, _JSON, max_size=2), st.booleans())
def test_any_settings_give_a_scheme_with_possible_blocks_or_a_reason(published, changes, of_weights):
    scheme = scheme_of(int4_with(**changes) if of_weights else published.settings | changes)
    assert not (scheme.unsupported and scheme.encodings)
    assert all(min(encoding.block_of(5, 7)) >= 1 for encoding in scheme.encodings)
