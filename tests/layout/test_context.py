import torch
from hypothesis import given
from hypothesis import strategies as st

from ductile.layout.context import TokenSlice, even_runs, key_heads, query_heads


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 1))
def test_slices_have_one_width_and_hold_each_token_once_in_order(length, degree, spare):
    rows = torch.arange(2 * length).view(2, length)
    parts = [TokenSlice(length, rank, degree, spare).take(rows, -1) for rank in range(degree)]
    (width,) = {part.shape[1] for part in parts}
    assert (width - spare - 1) * degree < length
    joined = torch.cat(parts, dim=1)
    assert joined[joined >= 0].view(2, length).equal(rows)
    assert not spare or all((part[:, -1] == -1).all() for part in parts)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 20))
def test_each_query_head_runs_once_with_its_own_key_head_on_evenly_loaded_ranks(keys, group, degree):
    shares, pairs = [query_heads(keys * group, rank, degree) for rank in range(degree)], []
    for share in shares:
        queries, theirs, runs = iter(share), iter(key_heads(share, group)), even_runs(share, group)
        for count, key_count in runs:
            for key in [next(theirs) for _ in range(key_count)]:
                pairs += [(next(queries), key) for _ in range(count // key_count)]
        assert len(runs) <= 3 and next(theirs, None) is None
    assert pairs == [(head, head // group) for head in range(keys * group)]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
