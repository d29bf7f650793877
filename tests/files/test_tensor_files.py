import contextlib
import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from ductile import DamagedError
from ductile.files.header import CHECKSUMS, Spec, parse_header, plan_header
from ductile.files.reader import TensorFile
from ductile.files.writer import TensorWriter, write_tensors
from tests.support.toy import assert_same_bits

TENSORS = {
    "odd": torch.arange(3, dtype=torch.uint8),
    "half": torch.arange(7, dtype=torch.bfloat16),
    "long": torch.arange(50_001, dtype=torch.float32),
    "none": torch.zeros(0, 3),
    "scalar": torch.tensor(2.5, dtype=torch.float64),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_tensors(path := tmp_path_factory.mktemp("files") / "a.safetensors", TENSORS)
    return path


def test_the_safetensors_package_reads_our_files_and_we_read_its(path, tmp_path):
    theirs = safetensors.torch.load_file(path)
    del theirs[CHECKSUMS]
    assert_same_bits(theirs, TENSORS)
    safetensors.torch.save_file(TENSORS, tmp_path / "b")
    assert_same_bits({name: TensorFile(tmp_path / "b", checked=False).tensor(name) for name in TENSORS}, TENSORS)


@given(
    start=st.integers(0, 50_001), length=st.integers(0, 50_001), dtype=st.sampled_from([torch.float32, torch.float64])
)
def test_any_range_is_read(path, start, length, dtype):
    expected = TENSORS["long"][start : start + length].to(dtype)
    TensorFile(path).read("long", start, out := torch.empty_like(expected))
    assert torch.equal(out, expected)


def test_a_file_is_the_same_however_its_tensors_are_cut_into_parts(tmp_path):
    values = TENSORS["long"]
    with TensorWriter(tmp_path / "parts", plan_header([Spec("x", values.dtype, (len(values),))])) as writer:
        for part in values.split([1, 0, 16_383, 20_000, 13_617]):
            writer.write(part)
        seal = writer.finish()
    assert seal == write_tensors(tmp_path / "whole", {"x": values})
    assert (tmp_path / "parts").read_bytes() == (tmp_path / "whole").read_bytes()


def test_every_flipped_bit_is_noticed(tmp_path):
    write_tensors(path := tmp_path / "small", {"a": torch.ones(3), "b": torch.ones(2, dtype=torch.bfloat16)})
    good = path.read_bytes()
    for index in range(len(good) * 8):
        bad = bytearray(good)
        bad[index // 8] ^= 1 << index % 8
        path.write_bytes(bad)
        with pytest.raises(DamagedError, match="small"):
            TensorFile(path).verify()


def test_a_partial_read_checks_its_own_chunks_and_no_others(path, tmp_path):
    data = bytearray(path.read_bytes())
    data[TensorFile(path).header.entries["long"].offset + 4 * 20_000] ^= 1
    (damaged := tmp_path / "damaged").write_bytes(data)
    TensorFile(damaged).read("long", 40_000, out := torch.empty(10))
    assert out[0] == 40_000
    with pytest.raises(DamagedError, match="long fails its checksum"):
        TensorFile(damaged).read("long", 20_005, out)


values = st.recursive(
    st.none() | st.integers() | st.sampled_from(["F32", "U8", "x"]) | st.floats(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "dtype", "shape", "data_offsets", "__metadata__"]), inner)
    ),
)


@given(values.map(lambda value: json.dumps(value).encode()) | st.binary() | st.just(b"[" * 100_000))
def test_a_header_is_parsed_or_refused_with_a_reason(text):
    with contextlib.suppress(ValueError):
        assert parse_header(len(text).to_bytes(8, "little") + text).file_bytes >= 8 + len(text)


def test_a_header_that_claims_a_huge_size_is_refused_without_reading_it(tmp_path):
    (path := tmp_path / "huge").write_bytes((2**62).to_bytes(8, "little") + b"{}")
    with pytest.raises(DamagedError, match="not a safetensors file"):
        TensorFile(path)
