"""Reading, changing and saving state that is in host memory."""

import math
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch

import ductile
from ductile.checkpoint import save, staging
from ductile.checkpoint.rescue import Rescue
from ductile.parallel.replicas import reducer
from ductile.parallel.replicas.integers import IntegerStage
from ductile.parallel.replicas.streamed import StreamedStage
from tests.parallel.offload.scenario import feed, stack
from tests.support.sharded import whole, whole_state
from tests.support.toy import assert_same_bits


def assert_as_without_offload(pool, world, job, *arguments, levels=("optimizer", "all")):
    expected = pool.run(world, job, "none", *arguments)
    for level in levels:
        for actual, reference in zip(pool.run(world, job, level, *arguments), expected, strict=True):
            assert_same_bits(actual, reference)


def stepped(group, level, **options):
    state = _, optimizer, window = stack(group, level, **options)
    feed(window)
    optimizer.step(window.finish())
    return state


def by_hand(group, level):
    """Everything that a caller's own loop may do between rounds."""
    model, optimizer, window = stepped(group, level)
    feed(window)
    records = model.record(), optimizer.record(), window.record()
    assert level == "none" or all(
        piece.is_cpu for piece in (*records[0].pieces.values(), *records[2].gradients.values())
    )
    feed(window)
    optimizer.step(window.finish())
    for part, record in zip((model, optimizer, window), records, strict=True):
        part.load(record)

    model.pieces["0.weight"].mul_(2)  # inside a window
    feed(window)
    window.add({"0.weight": torch.ones(16 * 16)}, count=1)  # to the sums that are still on their way to the host
    gradients = window.finish()
    found = {"copy": ductile.background(lambda copy: copy.pieces["0.weight"], gradients).result()}
    found["whole"] = model.full_tensor("1.weight", gradients.pieces["1.weight"]).cpu()
    gradients.pieces["2.weight"].neg_()
    optimizer.step(gradients)

    for device in (model.state.home, group.device):
        own = {name: (piece * 300).to(device) for name, piece in gradients.pieces.items()}
        optimizer.step(replace(gradients, pieces=own))
        found[f"clipped {len(found)}"] = own["0.weight"].cpu()
    for _ in range(2):
        with torch.no_grad():
            found[f"output {len(found)}"] = model(torch.ones(1, 16, device=group.device)).cpu()
        model.pieces["1.weight"].data.mul_(3)
    return found | whole_state(model, optimizer)


def test_records_gradients_and_pieces_behave_as_without_offload(gpu_ranks):
    assert_as_without_offload(gpu_ranks, 1, by_hand)


def after_a_failed_pass(group, level):
    model, optimizer, window = stepped(group, level)
    with pytest.raises(ZeroDivisionError), model.module[1].register_forward_hook(lambda *_: 1 / 0):
        feed(window)
    window.backward(model(torch.full((1, 16), math.inf, device=group.device)).float().sum(), count=1)
    with pytest.raises(ductile.NonFiniteError, match="nothing was saved"):
        ductile.save_in_background("unused", model, optimizer, window)
    with pytest.raises(ductile.NonFiniteError, match="nothing was updated"):
        optimizer.step(window.finish())
    feed(window)
    optimizer.step(window.finish())
    return whole_state(model, optimizer)


def test_an_exception_and_an_infinite_gradient_change_nothing(gpu_ranks):
    assert_as_without_offload(gpu_ranks, 1, after_a_failed_pass, levels=["all"])


def held_save(state, path):
    """Start a background save whose writer waits for the event. Returns that, and the future."""
    go = threading.Event()
    ductile.background(go.wait)
    return go, ductile.save_in_background(path, *state)


def save_while_training(group, level, folder):
    model, optimizer, window = state = stepped(group, level)
    feed(window)
    ductile.save(folder / "calm", *state)
    with mock.patch.object(staging, "host_buffer", wraps=staging.host_buffer) as buffers:
        go, saved = held_save(state, folder / "busy")
    assert buffers.call_count == len(window.view().gradients) == 3
    feed(window)
    wait = model.state.being_saved.wait
    with mock.patch.object(model.state.being_saved, "wait", lambda: go.set() or wait()):
        optimizer.step(window.finish())
    go.set()  # for a step that has not waited
    assert ductile.diff(saved.result(), folder / "calm") == []

    go, saved = held_save(state, folder / "torn")
    model.pieces["0.weight"].add_(1)
    go.set()
    with pytest.raises(ductile.StateError, match="was changed while it was saved"):
        saved.result()
    assert not (folder / "torn").exists()
    with mock.patch.object(save, "Draft", side_effect=OSError):
        assert ductile.save_in_background(folder / "failed", *state).exception()
    feed(window)
    optimizer.step(window.finish())


@pytest.mark.parametrize("level", ["optimizer", pytest.param("all", marks=pytest.mark.slow)])
def test_a_background_save_copies_only_the_sums_and_never_writes_torn_state(gpu_ranks, tmp_path, level):
    gpu_ranks.run(1, save_while_training, level, tmp_path)


def step_beside_an_unfinished_save(group):
    """Rank 1's wait for its file ends with an error, which stands for a wait that never ends."""
    model, optimizer, window = stack(group, "all")
    feed(window)
    if group.rank:
        model.state.being_saved = mock.Mock(**{"wait.side_effect": ductile.StateError("still writing")})
    with pytest.raises(ductile.StateError, match="still writing"):
        optimizer.step(window.finish())
    return optimizer.updates_begun


def test_no_rank_updates_while_another_waits_for_its_save_so_a_rescue_finds_one_step(ranks):
    assert ranks.run(2, step_beside_an_unfinished_save) == [0, 0]


def rescue_inside_a_window(group, folder):
    _, optimizer, window = state = stepped(group, "all")
    ductile.save(folder / "calm", *state)
    rescue = Rescue(optimizer, window, {}, adapters_only=False)
    feed(window)
    with rescue.reading({}) as shard:
        shard.write(folder / "rescued", lambda: None)
        assert shard.commit(folder / "rescued", lambda: None)


def test_a_rescue_writes_the_last_step_from_host_memory(gpu_ranks, tmp_path):
    gpu_ranks.run(1, rescue_inside_a_window, tmp_path)
    assert ductile.diff(tmp_path / "rescued", tmp_path / "calm") == []


def after_a_failed_reduction(group, level, kind):
    """With offload, the first attempt fails: for fixed sums, in their third chunk."""
    model, _, _ = stack(group, level, replicas=2)
    feed(window := ductile.Window(model, sums=kind))
    stage, calls = IntegerStage if kind == "fixed" else StreamedStage, []

    def failing(*arguments, reduce=stage.reduce):
        calls.append(reduce(*arguments))
        if len(calls) == (3 if kind == "fixed" else 1):
            raise ConnectionError("the link is down")
        return calls[-1]

    if level != "none":
        patches = mock.patch.object(stage, "reduce", failing), mock.patch.multiple(reducer, GPU_CHUNK=201, RETRIES=0)
        with patches[0], patches[1], pytest.raises(ductile.ReductionFailure):
            window.finish()
    return whole(model, window.finish().pieces)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fixed", "float"])
def test_a_failed_reduction_leaves_a_window_of_the_same_bits(gpu_ranks, kind):
    assert_as_without_offload(gpu_ranks, 2, after_a_failed_reduction, kind, levels=["all"])


def keeps_gathered(group, level):
    return stack(group, level, keep_gathered="auto")[0].rounds.keeps_gathered


def test_keeping_is_not_chosen_against_offload(gpu_ranks):
    assert [gpu_ranks.run(1, keeps_gathered, level)[0] for level in ("none", "optimizer", "all")] == [
        True,
        False,
        False,
    ]


def test_a_cpu_rank_accepts_every_level_and_refuses_other_values(alone):
    assert keeps_gathered(alone, "all") and stack(alone, "optimizer")[0].state.link is None
    for value in (True, "auto", "cpu", None):
        with pytest.raises(ductile.InputError, match='offload must be "none", "optimizer" or "all"'):
            stack(alone, value)
