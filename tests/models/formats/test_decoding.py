"""Weights that were published in FP8, MXFP4 and INT4 have the values that their makers' decoders give."""

import functools
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ductile
from ductile.files.header import plan_header
from ductile.files.reader import TensorFile
from ductile.layout.piece import Piece
from ductile.models.description import Description
from ductile.models.formats import scaled as reading
from ductile.models.formats.scaled import ScaledTensor
from ductile.models.formats.stored import StoredTensors
from tests.models.formats import scaled
from tests.models.formats.on_ranks import frozen_base, loaded
from tests.support import packed, tiny
from tests.support.runs import slow_except
from tests.support.toy import assert_same_bits

UNEVEN = {2: {"expert_degree": 2, "owners": [0, 4, 5]}, 3: {"expert_degree": 3, "owners": [0, 1, 1, 5]}}
MAIN = list(zip(["fp8 blocks", "fp4 experts", "mxfp4", "int4 zeros"]))


@functools.cache
def stored_and_expected(name):
    folder, twin = scaled.folders(name)
    stored = StoredTensors([folder / "model.safetensors"], name, Description.read(name, folder).quantization())
    return stored, safetensors.torch.load_file(twin / "model.safetensors")


def parameters_of(folder, dtype=torch.float32):
    return {name: parameter.detach() for name, parameter in tiny.load_model(folder, dtype).named_parameters()}


@pytest.mark.parametrize("name", scaled.FORMATS)
def test_the_files_read_as_those_of_the_floating_twin(name):
    stored, expected = stored_and_expected(name)
    assert len(stored.quantised) >= 4
    assert_same_bits({key: stored.tensor(key) for key in stored.specs}, expected)


@settings(max_examples=400)
@given(st.sampled_from(list(scaled.FORMATS)), st.integers(1, 300), st.booleans(), st.data())
def test_any_range_can_be_read_alone_in_tiles_of_any_size(name, tile, flipped, data):
    stored, expected = stored_and_expected(name)
    key = data.draw(st.sampled_from(sorted(stored.quantised)))
    source = replace(stored.quantised[key], transposed=stored.quantised[key].transposed != flipped)
    values = (expected[key].mT if flipped else expected[key]).flatten()
    start = data.draw(st.integers(0, len(values)))
    out = torch.empty(data.draw(st.integers(0, min(len(values) - start, 700))))
    with mock.patch.multiple(reading, _TILE_ELEMENTS=tile * 8, _READ_BYTES=tile + 50):
        source.read(start, out)
    assert_same_bits({key: out}, {key: values[start : start + len(out)]})


@pytest.mark.parametrize(("name",), slow_except(MAIN[:2], zip(scaled.FORMATS)))
def test_full_training_starts_from_the_same_decoded_bytes_on_1_2_and_3_ranks(ranks, alone, name):
    folder, twin = scaled.folders(name)
    expected = parameters_of(twin)
    assert_same_bits(loaded(alone, folder), expected)
    assert_same_bits(ranks.run(2, loaded, folder, **UNEVEN[2])[0], expected)
    assert_same_bits(ranks.run(3, loaded, folder)[0], expected)
    assert_same_bits(ranks.run(3, loaded, folder, torch.bfloat16, **UNEVEN[3])[0], parameters_of(twin, torch.bfloat16))


@pytest.mark.parametrize(("name",), slow_except(MAIN[2:], zip(scaled.FORMATS)))
def test_under_lora_the_base_keeps_the_same_stored_bytes_on_1_2_and_3_ranks(ranks, alone, name):
    folder, twin = scaled.folders(name)
    (held, decoded), expected = frozen_base(alone, folder), parameters_of(twin)
    floating = {key: tensor for key, tensor in held.items() if tensor.is_floating_point() and "lora" not in key}
    assert_same_bits(floating | decoded, expected)
    assert {key for key in expected if ".experts." in key and key.endswith("_proj")} <= decoded.keys()
    for world, layout in ((2, UNEVEN[2]), (3, UNEVEN[3]), (3, {})):
        assert_same_bits(ranks.run(world, frozen_base, folder, **layout)[0][0], held)


@pytest.mark.parametrize("name", ["fp8 stacks", "mxfp4"])
def test_under_lora_a_stack_holds_the_very_bytes_of_the_files(alone, name):
    folder, _ = scaled.folders(name)
    held, files = frozen_base(alone, folder)[0], safetensors.torch.load_file(folder / "model.safetensors")
    in_files = {tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in files.values()}
    words = [tensor for tensor in held.values() if tensor.dtype == torch.uint8]
    assert len(words) >= 8 and all(tensor.numpy().tobytes() in in_files for tensor in words)


@pytest.mark.parametrize("name", ["fp8 blocks", "mxfp4", "int4"])
def test_a_rank_reads_only_the_rows_of_its_own_piece(name):
    opened, parameter = ductile.open_model(str(scaled.folders(name)[0])), "model.layers.1.mlp.experts.gate_up_proj"
    shape, counts = tuple(opened.module.get_parameter(parameter).shape), []
    for piece in (Piece(shape), Piece(shape, 2, 5)):
        with mock.patch.object(ScaledTensor, "read_part", autospec=True, side_effect=ScaledTensor.read_part) as reads:
            opened.weights(parameter, piece.span, torch.empty(piece.slots))
        counts.append(sum(len(call.args[3]) for call in reads.mock_calls))
    assert counts[0] == 5 * counts[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compressed fp8 rows", "int4 zeros", "mxfp4"])
def test_a_gpu_decodes_the_same_bytes(gpu_ranks, alone, name):
    folder, _ = scaled.folders(name)
    on_gpu, here = gpu_ranks.run(2, frozen_base, folder, **UNEVEN[2])[0], frozen_base(alone, folder)
    assert_same_bits(on_gpu[0] | on_gpu[1], here[0] | here[1])


def test_fp4_may_be_stored_in_the_dtype_of_that_name(alone, tmp_path):
    folder, twin = scaled.folders("fp4 experts")

    def retype(held):
        held.update({key: t.view(torch.float4_e2m1fn_x2) for key, t in held.items() if t.dtype == torch.int8})

    packed.edit_weights(folder := shutil.copytree(folder, tmp_path / "model"), retype)
    assert_same_bits(loaded(alone, folder), parameters_of(twin))
    specs = {entry.spec for entry in TensorFile(folder / "model.safetensors", checked=False).header.entries.values()}
    assert {entry.spec for entry in plan_header(specs, checked=False).entries.values()} == specs


def test_experts_that_are_not_all_stored_alike_are_decoded_under_lora(alone, tmp_path):
    (folder, twin), key = scaled.folders("fp8 blocks"), "model.layers.1.mlp.experts.3.down_proj.weight"

    def make_floating(held):
        held[key] = safetensors.torch.load_file(twin / "model.safetensors")[key]
        del held[f"{key}_scale_inv"]

    packed.edit_weights(folder := shutil.copytree(folder, tmp_path / "model"), make_floating)
    (held, decoded), name = frozen_base(alone, folder), "model.layers.1.mlp.experts.down_proj"
    assert torch.equal(held[name], parameters_of(twin)[name]) and name.replace("down", "gate_up") in decoded
