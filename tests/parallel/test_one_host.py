"""Gradients through shared memory, and the other choices that follow from a rank's host."""

import importlib
from unittest import mock

import pytest
import torch

import ductile
from ductile.parallel import keeping
from ductile.transport import shared
from tests.parallel.test_sharding import BATCHES, sums_of
from tests.sharded import run_rounds
from tests.toy import Toy, assert_same_bits, gradient_sums


def sums_with_a_rank_apart(group, module, how):
    """As on another host, where the others' paths mean nothing; or where no file can be made."""
    with mock.patch.object(shared, how, (lambda _: None) if group.rank == 1 else getattr(shared, how)):
        return sums_of(group, module, BATCHES)[0], shared.shared_rows(group) is None


@pytest.mark.parametrize("how", ["_open", "_create"])
def test_if_one_rank_cannot_share_memory_all_use_gloo_and_keep_the_bits(ranks, how):
    module = Toy(dropout=0.2)
    for sums, by_gloo in ranks.run(3, sums_with_a_rank_apart, module, how):
        assert by_gloo
        assert_same_bits(sums, gradient_sums(module, BATCHES)[0])


def test_a_path_that_leads_to_another_file_is_not_opened(tmp_path):
    with (tmp_path / "other").open("wb") as other:
        assert shared._open([f"/proc/self/fd/{other.fileno()}", "ductile-0"]) is None


def exchange_many(group):
    """Two in flight at a time, of changing sizes."""
    rows, waiting = shared.shared_rows(group), []
    if rows is None:
        return 0
    peers = [peer for peer in range(group.world) if peer != group.rank]
    for number in range(60):
        length = 1 + number % 3 * 3000
        rows.outgoing(length, torch.int32).copy_(torch.tensor(peers)[:, None] + 10 * group.rank + 100 * number)
        waiting.append((number, length, rows.start(group)))
        while len(waiting) > (number < 59):
            sent, length, pending = waiting.pop(0)
            with rows.arrived(pending.wait(), length, torch.int32) as arrived:
                assert [row.unique().tolist() for row in arrived] == [[group.rank + 10 * p + 100 * sent] for p in peers]
    return len(rows._buffers)


def test_buffers_are_used_again_but_never_while_a_rank_reads_them(ranks):
    assert max(ranks.run(3, exchange_many)) <= 6


def kept_after_a_round(group, module, memories):
    with mock.patch.object(keeping, "rank_memory", lambda *_: memories[group.rank]):
        model = ductile.shard(module, group, keep_gathered="auto")
    run_rounds(model, ductile.Window(model), BATCHES[:2])
    return all(bucket.kept for bucket in model._buckets)


@pytest.mark.parametrize(("memories", "kept"), [((1e9, 2e9), True), ((1e9, 1e3), False)])
def test_weights_are_kept_only_if_they_are_small_for_every_rank(ranks, memories, kept):
    assert ranks.run(2, kept_after_a_round, Toy(), memories) == [kept, kept]


def shard_with_other_kernels(group):
    with mock.patch.object(importlib.import_module("ductile.parallel.shard"), "kernels_in_use", lambda: group.rank):
        with pytest.raises(ductile.InputError, match="disagree on whose CPU kernels"):
            ductile.shard(Toy(), group)
        ductile.shard(Toy(), group, exact=False)


def test_ranks_with_different_kernels_are_refused(ranks):
    ranks.run(2, shard_with_other_kernels)
