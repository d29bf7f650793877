import concurrent.futures
import errno
import math
import os
import shutil
import threading
from dataclasses import replace

import pytest
import torch

import ductile
from ductile import DamagedError, History, InputError, StateError, StorageError
from ductile.checkpoint import save as saving
from ductile.files.reader import TensorFile
from tests.checkpoint import scenario
from tests.checkpoint.scenario import build, files_of, flip, load_and_train, train_to_the_end, train_to_the_middle
from tests.support.sharded import run_rounds, whole_state
from tests.support.toy import Toy, assert_same_bits


@pytest.fixture(scope="module")
def unbroken(alone):
    return train_to_the_end(*train_to_the_middle(alone))


@pytest.mark.parametrize(
    ("saved_on", "loaded_on"),
    [(2, 3), (3, 2), (4, 1), *(pytest.param(*p, marks=pytest.mark.slow) for p in [(1, 4), (3, 3)])],
)
def test_a_window_saved_on_any_rank_count_ends_on_the_unbroken_bits(ranks, originals, unbroken, saved_on, loaded_on):
    assert_same_bits(ranks.run(loaded_on, load_and_train, originals / str(saved_on))[-1], unbroken)


def test_saving_changes_nothing(ranks, unbroken, tmp_path):
    assert_same_bits(ranks.run(2, scenario.train_and_save, tmp_path / "saved")[0], unbroken)


def test_no_state_is_invented_and_a_clock_starts_at_first_use(saved, unbroken):
    keys = ductile.Checkpoint(saved).keys()
    assert [key for key in keys if key.endswith("blocks.2.gain")] == ["weights/blocks.2.gain"]
    assert [key for key in keys if key.endswith("blocks.1.gain")] == ["weights/blocks.1.gain", "window/blocks.1.gain"]
    assert [key for key in keys if "head" in key] == []
    assert (unbroken["clock/blocks.0.gain"], unbroken["clock/blocks.2.gain"]) == (2, 1)


def held_writer(group, path):
    model, optimizer, window = train_to_the_middle(group)
    gate = threading.Event()
    ductile.background(gate.wait, 60)
    future = ductile.save_in_background(
        path, model, optimizer, window, extra={"row": 5}, attachments={"notes/a.txt": b"hello"}
    )
    train_to_the_end(model, optimizer, window)
    train_to_the_end(model, optimizer, window)
    assert not future.done()
    gate.set()
    train_to_the_end(model, optimizer, window)  # its collectives run beside the writer's
    return future.result(60)


def test_a_held_background_writer_saves_the_values_at_the_call(ranks, originals, tmp_path):
    assert ranks.run(3, held_writer, tmp_path / "saved") == [tmp_path / "saved"] * 3
    assert files_of(tmp_path / "saved") == files_of(originals / "3")


def two_saves_at_once(group, folder):
    model, optimizer, window = state = train_to_the_middle(group)
    options = {"extra": {"row": 5}, "attachments": {"notes/a.txt": b"hello"}}
    gate, waiting, places, write = threading.Event(), threading.Event(), [], saving.write_tensors
    wait = concurrent.futures.wait

    def held(path, tensors):
        assert gate.wait(60)
        places.append({key: tensor.data_ptr() for key, tensor in tensors.items()})
        return write(path, tensors)

    def open_the_gate_and_wait(futures):
        waiting.set()
        gate.set()
        return wait(futures)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "write_tensors", held)
        patch.setattr(concurrent.futures, "wait", open_the_gate_and_wait)
        first = ductile.save_in_background(folder / "first", *state, **options)
        train_to_the_end(model, optimizer, window)
        assert not waiting.is_set()
        second = ductile.save_in_background(folder / "second", *state)
        assert first.done()
        second.result(60)
    ductile.save(folder / "direct", *state)
    assert places[1]["weights/embed.weight"] != model.pieces["embed.weight"].data_ptr()
    assert all(places[1][key] == place for key, place in places[0].items() if not key.startswith("window"))


def test_a_second_background_save_waits_for_the_buffers_of_the_first_and_reuses_them(ranks, originals, tmp_path):
    ranks.run(2, two_saves_at_once, tmp_path)
    assert files_of(tmp_path / "first") == files_of(originals / "2")
    assert files_of(tmp_path / "second") == files_of(tmp_path / "direct")


def save_extremes(group, folder):
    model = ductile.shard(torch.nn.Linear(1500, 1000), group)  # a piece of several blocks
    for save in (ductile.save, ductile.save_in_background):
        for value in (math.nan, -math.inf):
            model.pieces["weight"][-1] = value if group.rank == 1 else 0
            with pytest.raises(ductile.NonFiniteError, match="weights/weight holds an infinity or a NaN"):
                save(folder / "refused", model)
    model.pieces["weight"].fill_(3e38)  # whose sum is infinite
    ductile.save_in_background(folder / "large", model).result(60)


def test_non_finite_state_is_refused_at_the_call_on_all_ranks_and_large_values_are_not(ranks, tmp_path):
    ranks.run(2, save_extremes, tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "large"]
    assert torch.equal(ductile.Checkpoint(tmp_path / "large").tensor("weights/weight"), torch.full((1000, 1500), 3e38))


def describe_one_replica(group, folder):
    model = ductile.shard(Toy(), group, replicas=2)
    optimizer, window = ductile.Optimizer(model), ductile.Window(model, scale=4.0)
    window.add({name: torch.ones_like(piece) for name, piece in model.pieces.items()}, count=1)
    optimizer.step(window.finish())
    ductile.save(folder / "whole", model, optimizer, window)
    window.add({name: torch.ones_like(piece) for name, piece in model.pieces.items()}, count=1)
    window._interrupted = True
    if group.rank in (1, 2):  # one of each replica, and the others take no part
        manifest, tensors = saving.describe(model, optimizer, window, None, False, one_replica=True)
        return manifest, saving.write_tensors(folder / f"part/shard-0000{group.rank % 2}.safetensors", tensors)


def test_ranks_of_different_replicas_describe_one_checkpoint_without_communicating(ranks, tmp_path):
    (tmp_path / "part").mkdir()
    _, (manifest, second), (same, first), _ = ranks.run(4, describe_one_replica, tmp_path)
    assert manifest == same and (manifest.ranks, manifest.replicas) == (2, 1)
    saving.write_manifest(tmp_path / "part", replace(manifest, shards=(first, second)), {})
    assert ductile.diff(tmp_path / "part", tmp_path / "whole") == []


def bytes_read(group, path):
    total, read = 0, TensorFile._read_raw

    def counting(self, offset, out):
        nonlocal total
        total += len(out)
        read(self, offset, out)

    model = ductile.shard(torch.nn.Linear(1000, 1000), group)
    if not path.exists():
        return ductile.save(path, model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorFile, "_read_raw", counting)
        ductile.load(path, model)
    return total


def test_a_rank_reads_only_its_own_bytes(ranks, tmp_path):
    ranks.run(1, bytes_read, tmp_path / "saved")
    assert all(1_000_000 < total < 1_200_000 for total in ranks.run(4, bytes_read, tmp_path / "saved"))


def full_disk_on_rank_1(group, run):
    def full(path, tensors):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    state = train_to_the_middle(group)
    ductile.save(History(run).path(1), *state)
    with pytest.MonkeyPatch.context() as patch:
        if group.rank == 1:
            patch.setattr(saving, "write_tensors", full)
        with pytest.raises(StorageError, match=r"on rank 1: could not write .*shard-00001.*No space left"):
            ductile.save(History(run).path(2), *state)
        assert isinstance(ductile.save_in_background(History(run).path(2), *state).exception(60), StorageError)
    with pytest.raises(InputError, match="already exists"):
        ductile.save(History(run).path(1), *state)
    with pytest.raises(InputError, match="must be JSON"):
        ductile.save(History(run).path(2), *state, extra={"a": torch.ones(1)})
    with pytest.raises(InputError, match="not a plain relative path"):
        ductile.save(History(run).path(2), *state, attachments={"../a": b""})


def test_a_write_error_on_one_rank_fails_all_and_leaves_the_older_checkpoint(ranks, tmp_path):
    ranks.run(3, full_disk_on_rank_1, tmp_path)
    assert list((tmp_path / "checkpoints").iterdir()) == [History(tmp_path).path(1)]
    assert ductile.Checkpoint(tmp_path).verify() == []


def refused_load(group, path, error, message):
    model, optimizer, window = build(group, seed=9)
    run_rounds(model, window, scenario.FIRST)
    before, totals = whole_state(model, optimizer), window.totals
    with pytest.raises(error, match=message):
        ductile.load(path, model, optimizer, window)
    assert_same_bits(whole_state(model, optimizer), before)
    assert window.totals == totals


def test_a_flipped_bit_is_refused_by_name_on_all_ranks_with_nothing_loaded(ranks, saved):
    shard = saved / "shard-00001.safetensors"
    flip(shard, TensorFile(shard).header.entries["weights/embed.weight"].offset + 3)
    ranks.run(2, refused_load, saved, DamagedError, r"shard-00001\.safetensors is damaged: weights/embed\.weight")


def test_a_cut_file_is_refused_by_name_on_all_ranks(ranks, saved):
    os.truncate(saved / "shard-00000.safetensors", 20_000)
    ranks.run(3, refused_load, saved, DamagedError, r"shard-00000\.safetensors is damaged: it is cut short")


def test_another_model_or_optimizer_is_refused_and_pending_gradients_are_never_dropped(alone, saved):
    with pytest.raises(StateError, match=r"has blocks\.2\..*which the model lacks"):
        ductile.load(saved, ductile.shard(Toy(layers=2)))
    with pytest.raises(StateError, match=r"blocks\.0\.norm\.weight: trainability differs"):
        ductile.load(saved, ductile.shard(Toy()))
    model, optimizer, window = build(alone)
    with pytest.raises(StateError, match="saved inside a window"):
        ductile.load(saved, model, optimizer)
    with pytest.raises(StateError, match=r"up\.weight: the saved role"):
        ductile.load(saved, model, ductile.Optimizer(model), window)
    assert ductile.load(saved, model) == {"row": 5}


def test_the_history_orders_by_number_and_deletes_only_checkpoints(saved, tmp_path):
    history = History(tmp_path)
    paths = [history.path(9, 10_000), history.path(10), history.path(10, 2), history.path(10**8)]
    for path in paths:
        shutil.copytree(saved, path)
    history.path(10**9).mkdir()  # no manifest
    (history.folder / "step-mine").mkdir()
    assert history.all() == paths
    history.prune(2)
    history.tidy()
    others = {"step-mine", history.path(10**9).name + ".incomplete-1"}
    assert {path.name for path in history.folder.iterdir()} == {path.name for path in paths[2:]} | others
