"""Gradients through shared memory, and the other choices that follow from a rank's host."""

import copy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ductile
from ductile.kernels import linears
from ductile.parallel.buckets import keeping
from ductile.transport import shared
from tests.parallel.batches import BATCHES, sums_of
from tests.support.sharded import run_rounds
from tests.support.toy import Toy, assert_same_bits, gradient_sums

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is shared only on Linux")


def buffers_in_use(group):
    memory = shared.shared_memory(group)
    assert memory, "the ranks of one host do not share memory"
    return len(memory._buffers)


def sums_without_all_to_all(group, module):
    with mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError("gradients went through gloo")):
        return sums_of(group, module, BATCHES)[0]


@needs_linux
def test_ranks_of_one_host_exchange_gradients_through_shared_memory(ranks):
    module = Toy(dropout=0.2)
    assert_same_bits(ranks.run(2, sums_without_all_to_all, module)[1], gradient_sums(module, BATCHES)[0])


def sums_with_a_rank_apart(group, module, how):
    """As on another host, where the others' paths mean nothing; or where no file can be made."""
    with mock.patch.object(shared, how, (lambda _: None) if group.rank == 1 else getattr(shared, how)):
        return sums_of(group, module, BATCHES)[0], shared.shared_memory(group) is None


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
    """Two in flight at a time, of changing sizes. They are read out of order, and one rank leaves some unread."""
    memory, waiting = shared.shared_memory(group), []
    assert memory, "the ranks of one host do not share memory"
    for number in range(90):
        length = 1 + number % 3 * 3000
        buffer = memory.reserve(4 * length)
        buffer.bytes.view(torch.int32)[:length] = group.rank + 10 * number
        waiting.append((number, length, memory.start(buffer, group)))
        while len(waiting) > (number < 89):
            sent, length, pending = waiting.pop(-1 if number % 5 == 0 else 0)
            notes = pending.wait()
            if group.rank or sent % 2:
                arrived = [row[:length].unique().tolist() for row in memory.arrived(notes, torch.int32)]
                assert arrived == [[rank + 10 * sent] for rank in range(group.world)]
    return buffers_in_use(group)


@needs_linux
def test_buffers_are_used_again_but_never_while_a_rank_reads_them(ranks):
    assert all(2 <= count <= 9 for count in ranks.run(3, exchange_many))


def kept_after_a_round(group, module, memories):
    with mock.patch.object(keeping, "rank_memory", lambda *_: memories[group.rank]):
        model = ductile.shard(module, group, keep_gathered="auto")
    run_rounds(model, ductile.Window(model), BATCHES[:2])
    return all(bucket.kept for bucket in model.state.buckets)


@pytest.mark.parametrize(("memories", "kept"), [((1e9, 2e9), True), ((1e9, 1e3), False)])
def test_weights_are_kept_only_if_they_are_small_for_every_rank(ranks, memories, kept):
    assert ranks.run(2, kept_after_a_round, Toy(), memories) == [kept, kept]


def frozen_over_windows(group, module):
    next(p for name, p in module.named_parameters() if p.ndim == 2).requires_grad_(False)
    models = [ductile.shard(copy.deepcopy(module), group, keep_gathered=keep) for keep in (True, False)]
    frozen = [bucket for bucket in models[0].state.buckets if not bucket.trainable]
    windows, seen = [*map(ductile.Window, models)], []
    for change in (False, False, True):
        for model in models if change and group.rank == 1 else ():
            model.pieces[frozen[0].placements[0].name].data.mul_(2)
        with mock.patch.object(frozen[0], "start_gather", wraps=frozen[0].start_gather) as gathers:
            for model, window in zip(models, windows, strict=True):
                run_rounds(model, window, BATCHES[:2])
        assert_same_bits(*(window.finish().pieces for window in windows))
        seen.append(gathers.call_count)
    return seen


def test_frozen_weights_stay_gathered_until_a_rank_writes_to_them(ranks):
    assert ranks.run(2, frozen_over_windows, Toy()) == [[1, 0, 1]] * 2


def buffers_after_idling(group):
    model = ductile.shard(torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(20))), group)
    with torch.no_grad():
        for _ in range(3):
            model.idle() if group.rank else model(torch.ones(3))
    return buffers_in_use(group)


@needs_linux
def test_an_idle_rank_uses_its_buffers_again(ranks):
    assert all(1 <= count <= 4 for count in ranks.run(2, buffers_after_idling))


def gradients_that_a_hook_kept(group):
    module, kept = torch.nn.Sequential(torch.nn.Linear(8, 8, dtype=torch.bfloat16)), []

    def forward(x):
        module[0].weight.register_hook(lambda gradient: kept.append((gradient, gradient.clone())))
        return linears.linear(x, module[0].weight)

    module[0].forward = forward
    window = ductile.Window(model := ductile.shard(module, group))
    for number in range(6):
        window.backward(model(torch.full((2, 8), number, dtype=torch.bfloat16)).sum(), count=1)
    assert buffers_in_use(group)
    return [torch.equal(*pair) for pair in kept]


@needs_linux
def test_a_gradient_that_a_hook_keeps_is_not_overwritten(ranks):
    assert ranks.run(2, gradients_that_a_hook_kept) == [[True] * 6] * 2


def shard_with_other_kernels(group):
    with mock.patch("ductile.kernels.cpu.native.library.kernels_in_use", lambda: group.rank):
        with pytest.raises(ductile.InputError, match="disagree on whose CPU kernels"):
            ductile.shard(Toy(), group)
        ductile.shard(Toy(), group, exact=False)


def test_ranks_with_different_kernels_are_refused(ranks):
    ranks.run(2, shard_with_other_kernels)
