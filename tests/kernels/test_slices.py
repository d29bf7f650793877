"""The copies to and from a collective's buffer."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ductile.kernels.slices import pack_slices, unpack_slices
from tests.kernels import back_ends
from tests.support.sharded import piece_of

TENSORS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3), st.booleans()), min_size=1, max_size=5)


@pytest.mark.parametrize("name", back_ends.ALL)
@settings(max_examples=60)
@given(ranks=st.integers(1, 5), tensors=TENSORS, sent=st.sampled_from([torch.bfloat16, torch.float32]))
def test_each_row_has_its_ranks_piece_of_each_tensor_and_zeros_elsewhere(name, ranks, tensors, sent):
    on, columns, flats, expected = back_ends.named(name), [], [], torch.zeros(ranks, 0)
    for length, gap, absent in tensors:
        whole = torch.zeros(length) if absent else torch.randn(length).bfloat16()
        pieces = torch.stack([piece_of(whole, rank, ranks) for rank in range(ranks)])
        columns.append(slice(expected.shape[1], expected.shape[1] + pieces.shape[1]))
        flats.append((whole[:0] if absent else whole).to(on.device))
        expected = torch.cat([expected, pieces, torch.zeros(ranks, gap)], dim=1)
    expected = torch.nn.functional.pad(expected, (0, int(not expected.numel()))).to(sent)  # a bucket is never empty
    rows = torch.full_like(expected, torch.nan, device=on.device)
    on(pack_slices)(rows, columns, flats)
    assert torch.equal(rows.cpu(), expected)

    wholes = [rows.new_full((ranks, its.stop - its.start), torch.nan) for its in columns]
    on(unpack_slices)(rows, columns, wholes)
    assert all(torch.equal(whole.cpu(), expected[:, its]) for whole, its in zip(wholes, columns, strict=True))
