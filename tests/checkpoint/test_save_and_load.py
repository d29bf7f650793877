import errno
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch

import ductile
from ductile import DamagedError, History, InputError, StateError, StorageError
from ductile.checkpoint import save as saving
from ductile.files.reader import TensorFile
from tests.checkpoint import scenario
from tests.checkpoint.scenario import build, files_of, flip, load_and_train, train_to_the_end, train_to_the_middle
from tests.sharded import run_rounds, whole_state
from tests.toy import Toy, assert_same_bits


@pytest.fixture(scope="module")
def unbroken(alone):
    return train_to_the_end(*train_to_the_middle(alone))


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(1, 4), (2, 3), (3, 2), (4, 1), (3, 3)])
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


KILLED_AT_EACH_OPERATION = """
import itertools, os, shutil, signal, sys, torch, ductile

model = ductile.shard(torch.nn.Linear(3, 3))
for count in itertools.count():
    history = ductile.History(f"{sys.argv[1]}/{count}")
    ductile.save(history.path(1), model, extra={"step": 1})
    if not (child := os.fork()):
        operations = itertools.count()
        events = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
        sys.addaudithook(lambda event, _: event in events and next(operations) == count and os.kill(os.getpid(), 9))
        ductile.save(history.path(2), model, extra={"step": 2}, attachments={"a": b"a"})
        history.prune(1)
        os._exit(0)
    if not os.waitpid(child, 0)[1]:
        break
"""


def test_a_kill_at_any_file_operation_of_a_save_and_a_prune_leaves_a_whole_newest_checkpoint(tmp_path):
    subprocess.run(
        [sys.executable, "-c", KILLED_AT_EACH_OPERATION, tmp_path],
        check=True,
        timeout=120,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    steps = []
    for run in sorted(tmp_path.iterdir(), key=lambda path: int(path.name)):
        assert all(ductile.Checkpoint(path).verify() == [] for path in History(run).all())
        steps.append(ductile.Checkpoint(run).extra["step"])
        History(run).tidy()
        assert sorted((run / "checkpoints").iterdir()) == History(run).all()
    assert steps == sorted(steps)
    assert steps.count(1) > 5 and steps.count(2) > 5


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
