"""What offload leaves on the GPU, what it copies, and how often the host waits."""

import gc
import itertools
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ductile.parallel.offload import streaming, sums
from ductile.parallel.offload.link import HostLink
from tests.gpu import simulated
from tests.parallel.offload.scenario import feed, stack

WIDTH = 32
UNIT = WIDTH * WIDTH  # parameters


def bytes_on_gpu():
    """Those of the tensors that Python refers to, which all state is."""
    tensors = [
        value for value in gc.get_objects() if type(value) is torch.Tensor and not (value.is_cpu or value.is_meta)
    ]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def peak_bytes(group, level, layers):
    """Over a window of two rounds and its step, sampled as each copy starts."""
    gc.collect()
    gc.freeze()  # so that only new tensors are listed
    samples = []

    def sampling(method):
        return lambda link, copies: samples.append(bytes_on_gpu()) or method(link, copies)

    with (
        mock.patch.object(streaming, "BATCH_ELEMENTS", UNIT // 2),
        mock.patch.multiple(HostLink, upload=sampling(HostLink.upload), download=sampling(HostLink.download)),
    ):
        model, optimizer, window = stack(group, level, layers, WIDTH)
        feed(window)
        feed(window)
        optimizer.step(window.finish())
    state = [tensor for held in optimizer.view().states.values() for tensor in held.tensors.values()]
    assert all(tensor.is_cpu for tensor in (*model.pieces.values(), *state))
    assert group.device.type != "cuda" or all(tensor.is_pinned() for tensor in (*model.pieces.values(), *state))
    return max(samples), bytes_on_gpu()


@pytest.mark.parametrize(("level", "resident"), [("all", 0), pytest.param("optimizer", 2, marks=pytest.mark.slow)])
def test_gpu_memory_grows_only_by_what_the_level_leaves_there(gpu_ranks, level, resident):
    (few, _), (many, at_rest) = (gpu_ranks.run(1, peak_bytes, level, layers)[0] for layers in (3, 5))
    activations = 5 * 4 * WIDTH
    assert many - few <= 2 * resident * UNIT + activations
    assert at_rest <= 5 * resident * UNIT + activations
    in_a_round = 4 * sums.UNITS_ON_GPU + 2 * (4 + 2) + 2 * 2  # sums, two units' weights as they are rounded, gradients
    in_the_step = streaming.BATCHES_ON_GPU * 16 / 2
    assert many <= (max(in_a_round, in_the_step) + 5 * resident) * UNIT + activations


def traffic(group, level):
    """The bytes a parameter, up and down, of a later window's first round, its second round, and its step."""
    moved, found = Counter(), []

    def counting(method):
        return lambda link, copies: moved.update({method: sum(t.nbytes for t, _ in copies)}) or method(link, copies)

    _, optimizer, window = stack(group, level, 4, WIDTH)
    feed(window)
    optimizer.step(window.finish())
    methods = HostLink.upload, HostLink.download
    with mock.patch.multiple(HostLink, upload=counting(HostLink.upload), download=counting(HostLink.download)):
        for work in (lambda: feed(window), lambda: feed(window), lambda: optimizer.step(window.finish())):
            work()
            found.append(tuple(moved.pop(method, 0) / (4 * UNIT) for method in methods))
    return found


def test_nothing_travels_twice_or_in_a_wider_dtype_than_it_must(gpu_ranks):
    again = 2 * 3 / 4  # Backward fetches the weights of every unit but the last.
    assert gpu_ranks.run(1, traffic, "optimizer") == [[(4, 4), (4, 4), (20, 12)]]
    assert gpu_ranks.run(1, traffic, "all") == [[(4 + again, 2 + 4), (2 + again + 4, 4), (20, 12)]]


def syncs(group, level):
    _, optimizer, window = stack(group, level)
    with simulated.counting() as rounds:
        feed(window)
        feed(window)
    with simulated.counting() as step, mock.patch.object(streaming, "BATCH_ELEMENTS", 200):
        optimizer.step(window.finish())
    return rounds.syncs, step.syncs


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_host_waits_no_more_in_a_round_and_once_more_in_a_step(simulated_ranks, world):
    assert simulated_ranks.run(world, syncs, "none") == [(2, 1)] * world
    for level in ("optimizer", "all"):
        assert simulated_ranks.run(world, syncs, level) == [(2, 2)] * world


def pinnings(group):
    _, optimizer, window = stack(group, "all")
    found, kept = [], []
    for _ in range(4):
        with mock.patch.object(HostLink, "zeros", autospec=True, side_effect=HostLink.zeros) as zeros:
            feed(window)
            optimizer.step(gradients := window.finish())
        found.append(zeros.call_count)
        kept = kept or [(piece, piece.clone()) for piece in gradients.pieces.values()]
        del gradients
    assert all(torch.equal(*pair) for pair in kept)
    return found


def test_the_sums_memory_is_used_again_unless_the_caller_still_holds_it(gpu_ranks):
    assert gpu_ranks.run(1, pinnings) == [[3 + 2 * 3, 3, 0, 0]]


@given(st.lists(st.integers(0, 40), max_size=8), st.integers(1, 30))
def test_batches_are_full_and_cover_each_element_once_in_order(lengths, elements):
    cut = [
        [(row, at) for row, part in batch for at in range(100)[part]] for batch in streaming.batches(lengths, elements)
    ]
    assert [*itertools.chain(*cut)] == [(row, at) for row, length in enumerate(lengths) for at in range(length)]
    assert all(len(batch) == elements for batch in cut[:-1]) and all(0 < len(batch) <= elements for batch in cut)
