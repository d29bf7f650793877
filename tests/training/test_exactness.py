import itertools
import math

import pytest
import torch

import ductile
from ductile import NonFiniteError
from tests.support import tiny
from tests.support.runs import Runs, assert_same_run, slow_except
from tests.support.toy import assert_close, assert_same_bits

KINDS = {
    "fp32": ("precision=fp32",),
    "bf16": ("precision=bf16",),
    "fp16": ("precision=fp16",),
    "muon on two threads": ("precision=fp32", "optimizer.name=muon", "threads=2"),
    "muon without masters": (
        "precision=bf16",
        "optimizer.name=muon",
        "init=random",
        "batch.micro_rows=2",
        "batch.step_rows=9",
        "optimizer.masters=false",
    ),
}


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("evaluation") / "eval.jsonl", tiny.random_rows(5, 1))


@pytest.fixture
def settings(runs, kind, evaluation):
    """The overrides of that kind of run, which has dropout and shuffling. The run "unbroken" is trained with them."""
    settings = *KINDS[kind], f"data.eval={evaluation}"
    runs.train_once("unbroken", 1, *settings)
    assert [line["step"] for line in runs.metrics("unbroken")] == [1, 2, 3, 4]
    assert all(line["grad_norm"] > 0 for line in runs.metrics("unbroken"))
    return settings


@pytest.mark.parametrize(
    ("kind", "world"),
    slow_except([("bf16", 4), ("fp16", 3), ("muon on two threads", 2)], itertools.product(KINDS, (2, 3, 4))),
)
def test_any_rank_count_gives_the_same_bits(runs, settings, world):
    runs.train("sharded", world, *settings)
    assert_same_run(runs, "sharded")


@pytest.mark.parametrize(("kind",), slow_except([("fp32",), ("muon without masters",)], zip(KINDS)))
def test_a_chain_of_mid_window_stops_on_changing_ranks_gives_the_same_bits(runs, settings):
    for world, stop, free in (
        (2, 3, "recompute=true"),
        (4, 5, "prefetch=false"),
        (1, 1, "checkpoint.keep=1"),
        (3, 7, "keep_gathered=false"),
    ):
        assert "Stopped inside step" in runs.train("chain", world, *settings, free, stop=stop)
    assert "Finished" in runs.train("chain", 2, *settings)
    assert_same_run(runs, "chain")


def test_dropout_and_shuffling_are_really_on(runs):
    runs.train("first", 1, "steps=1", "data.shuffle=false")
    runs.train("other seed", 1, "steps=1", "data.shuffle=false", "seed=1")
    runs.train("shuffled", 1, "steps=1")
    first, other_seed, shuffled = (runs.metrics(name)[0] for name in ("first", "other seed", "shuffled"))
    assert first["weight"] == other_seed["weight"] != shuffled["weight"]
    assert first["loss"] != other_seed["loss"]


def test_a_mixture_of_experts_on_two_threads_keeps_its_bits_too(ranks, tmp_path):
    model = tiny.save_model(
        tmp_path / "model", "qwen3_moe", num_experts=5, num_experts_per_tok=2, moe_intermediate_size=22
    )
    runs = Runs(ranks, tmp_path, model)
    runs.train("unbroken", 1, "optimizer.name=muon", "threads=2", "steps=2")
    runs.train("moved", 2, "optimizer.name=muon", "threads=2", "steps=2", stop=9)
    runs.train("moved", 3, "optimizer.name=muon", "threads=2", "steps=2")
    assert_same_run(runs, "moved")


def test_an_offline_reshard_inside_a_window_keeps_the_bits(runs):
    settings = "optimizer.name=muon", "batch.step_rows=3", "steps=3"
    runs.train("unbroken", 1, *settings)
    runs.train("before", 2, *settings, stop=5)
    ductile.reshard(runs.folder / "before", runs.folder / "resharded", 3)
    runs.train("after", 3, *settings, f"checkpoint.resume_from={runs.folder / 'resharded'}")
    assert_same_bits(runs.tensors("after"), runs.tensors("unbroken"))
    assert runs.metrics("after") == runs.metrics("unbroken")[1:]


@pytest.mark.parametrize("settings", [("batch.micro_rows=1",), ("batch.micro_rows=4",), ("exact=false",)])
def test_gradients_and_steps_equal_plain_pytorch(ranks, tmp_path, settings):
    folder, rows = tiny.save_model(tmp_path / "model", "llama"), tiny.random_rows(11)
    runs = Runs(ranks, tmp_path, folder, rows)
    settings += (
        "epochs=1",
        "batch.step_rows=8",
        "data.shuffle=false",
        "optimizer={lr: 0.01, eps: 0.01, schedule: linear}",
    )
    model = tiny.load_model(folder)

    runs.train("run", 3, *settings, stop=1 if "batch.micro_rows=4" in settings else 4)
    weight = ductile.Checkpoint(tmp_path / "run").manifest.window.totals.weight
    pending = {name: total / weight for name, total in runs.tensors("run", "window/").items()}
    assert_close(pending, tiny.gradients(model, rows[:4])[1], 1e-5)

    runs.train("run", 2, *settings)
    optimizer = torch.optim.AdamW(model.parameters(), eps=0.01, weight_decay=0)
    for line, window, lr in zip(runs.metrics("run"), (rows[:8], rows[8:]), (0.01, 0.005), strict=True):
        loss, _ = tiny.gradients(model, window)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        assert (line["loss"], line["grad_norm"], line["lr"]) == pytest.approx((loss, norm, lr), rel=1e-5)
    assert_close(runs.tensors("run", "weights/"), dict(model.named_parameters()), 1e-5)


def test_37_shuffled_rows_on_2_then_3_then_1_ranks_hold_the_unbroken_runs_rows(ranks, tmp_path, llama):
    """Row n has the weight 2**n, so a step's weight spells out its rows."""
    rows = [{"input_ids": [n + 3, 5], "weight": 2**n} for n in range(37)]
    runs = Runs(ranks, tmp_path, llama, rows)
    runs.train("unbroken", 1, "epochs=2")
    for world, stop in ((2, 15), (3, 26), (1, None)):
        runs.train("moved", world, "epochs=2", stop=stop)
    assert_same_run(runs, "moved")
    weights = [int(line["weight"]) for line in runs.metrics("moved")]
    assert [weight.bit_count() for weight in weights] == [6, 6, 6, 6, 6, 6, 1] * 2
    assert sum(weights[:7]) == sum(weights[7:]) == 2**37 - 1


def test_stopping_after_every_microbatch_of_2_short_epochs_changes_nothing(ranks, tmp_path, llama):
    runs = Runs(ranks, tmp_path, llama, tiny.random_rows(5))
    settings = "epochs=2", "batch.step_rows=3"
    runs.train("unbroken", 2, *settings)
    for microbatch in range(10):
        runs.train("stopping", 1 + microbatch % 3, *settings, stop=1)
    assert_same_run(runs, "stopping")
    assert "is finished: 4 steps" in runs.train("stopping", 2, *settings)
    runs.train("saving", 1, *settings, "checkpoint={every_minutes: 1.0e-9, keep: 99}")
    assert len(ductile.History(tmp_path / "saving").all()) == 11
    assert_same_run(runs, "saving")


def test_7_training_rows_and_2_evaluation_rows_on_3_ranks_are_each_used_once(ranks, tmp_path):
    folder, evaluation = tiny.save_model(tmp_path / "model", "llama", attention_dropout=0.5), tiny.random_rows(2, 1)
    runs = Runs(ranks, tmp_path, folder, [{"input_ids": [4, 5], "weight": 2**n} for n in range(7)])
    runs.train(
        "run", 3, "epochs=1", "batch.step_rows=8", f"data.eval={tiny.write_rows(tmp_path / 'eval.jsonl', evaluation)}"
    )
    (line,) = runs.metrics("run")
    trained = tiny.load_model(ductile.export(tmp_path / "run", tmp_path / "exported"))
    assert (line["tokens"], line["weight"]) == (7, 127)
    assert line["eval_loss"] == pytest.approx(tiny.mean_loss(trained, evaluation).item(), rel=1e-6)


def test_a_window_without_targets_updates_nothing_and_is_logged(ranks, tmp_path, llama):
    empty = [{"input_ids": [4]}, {"input_ids": [4, 5], "labels": [4, -100]}, {"input_ids": [4, 5], "weight": 0}]
    runs = Runs(ranks, tmp_path, llama, [*empty[:2], {"input_ids": [4, 5, 6]}, *empty])
    settings = "steps=3", "batch.step_rows=3", "data.shuffle=false"
    runs.train("run", 3, *settings, stop=3)
    before = runs.tensors("run")
    runs.train("run", 3, *settings, stop=3)
    assert_same_bits(runs.tensors("run"), before)
    runs.train("run", 3, *settings)
    first, second, third = runs.metrics("run")
    assert math.isfinite(first["loss"] + first["grad_norm"] + third["loss"])
    assert (second["step"], second["loss"], second["tokens"], second["weight"]) == (2, None, 1, 0)


def with_one_huge_row(ranks, tmp_path, llama, weight):
    rows = tiny.random_rows(12)
    rows[5] = {"input_ids": [4, 5, 6], "weight": weight}
    return Runs(ranks, tmp_path, llama, rows), ("steps=3", "batch.step_rows=4", "data.shuffle=false")


def test_a_non_finite_gradient_stops_the_run_and_saves_nothing_poisoned(ranks, tmp_path, llama):
    runs, settings = with_one_huge_row(ranks, tmp_path, llama, 3e38)
    for stop in (6, None):
        with pytest.raises(NonFiniteError, match=r"step 2: .*optimizer\.non_finite=skip"):
            runs.train("run", 2, *settings, "checkpoint.every_steps=1", stop=stop)
        history = ductile.History(tmp_path / "run")
        assert history.all() == [history.path(1)]
    runs.train("run", 3, *settings, "optimizer.non_finite=skip")
    assert [line.get("skipped") for line in runs.metrics("run")] == [None, True, None]


@pytest.mark.parametrize(("setting", "weight"), [("optimizer.non_finite=skip", 3e38), ("precision=fp16", 1e6)])
def test_an_overflowing_window_is_skipped_even_across_a_stop_inside_it(ranks, tmp_path, llama, setting, weight):
    runs, settings = with_one_huge_row(ranks, tmp_path, llama, weight)
    runs.train("unbroken", 1, *settings, setting)
    runs.train("moved", 2, *settings, setting, stop=7)
    assert all(tensor.isfinite().all() for tensor in runs.tensors("moved").values())
    runs.train("moved", 3, *settings, setting)
    assert_same_run(runs, "moved")
    assert [line.get("skipped") for line in runs.metrics("moved")] == [None, True, None]
    assert set(ductile.Checkpoint(tmp_path / "moved").manifest.optimizer.clocks.values()) == {2}
    if "fp16" in setting:
        assert [line["loss_scale"] for line in runs.metrics("moved")] == [16, 16, 8]
