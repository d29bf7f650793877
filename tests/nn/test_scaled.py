"""Decoding FP8, MXFP4 and INT4, against the definitions of their numbers."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ductile.nn.quant.scaled import FP8, ScaledFormat
from ductile.state.schema import from_json, to_json
from tests.support.toy import assert_same_bits

ONE = torch.tensor([[127]], dtype=torch.uint8)


@pytest.mark.parametrize("element", FP8)
def test_every_finite_fp8_code_has_the_value_of_torchs_cast(element):
    codes = torch.arange(256, dtype=torch.uint8)
    expected = codes.view(FP8[element]).float()
    codes, expected = codes[None, expected.isfinite()], expected[None, expected.isfinite()]
    words = {"codes": codes, "scales": ONE}
    decoded = ScaledFormat(element, "e8m0", (1, 256)).decode(words, *codes.shape, torch.float32)
    assert_same_bits({element: decoded}, {element: expected})


def test_every_finite_e8m0_scale_has_the_value_of_torchs_cast():
    scales = torch.arange(255, dtype=torch.uint8)
    values = ScaledFormat("e2m1", "e8m0", (1, 32)).scale_values(scales)
    assert_same_bits({"scales": values}, {"scales": scales.view(torch.float8_e8m0fnu).float()})


@given(st.tuples(*[st.integers(1, 5)] * 4), st.integers(1, 2), st.booleans())
def test_each_code_takes_the_zero_point_and_the_scale_of_its_own_block(sizes, runs, transposed):
    (run, columns, height, width), generator = sizes, torch.Generator().manual_seed(0)
    packing = ScaledFormat("int4", "e8m0", (height, width), zeros=True, runs=runs, transposed=transposed)
    shape = (columns, runs * run) if transposed else (runs * run, columns)
    ranges = {"codes": (0, 256), "scales": (120, 130), "zeros": (0, 16)}
    parts = packing.parts((2,), *shape).items()
    words = {
        part: torch.randint(*ranges[part], size, dtype=dtype, generator=generator) for part, (size, dtype) in parts
    }
    (codes, scales, zeros), expected = (words[part].tolist() for part in ranges), []
    for expert, row, column in itertools.product(range(2), range(runs * run), range(columns)):
        down, across = row // run * len(range(0, run, height)) + row % run // height, column // width
        code = codes[expert][row][column // 2] >> column % 2 * 4 & 15
        expected.append((code - zeros[expert][down][across]) * 2.0 ** (scales[expert][down][across] - 127))
    decoded = packing.decode(words, *shape, torch.float32)
    assert (decoded.mT if transposed else decoded).flatten().tolist() == expected
    assert from_json(ScaledFormat, to_json(packing)) == packing
