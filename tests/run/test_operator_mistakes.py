"""Ordinary mistakes and changes of mind lose no work, and never end in a "Finished" that is not true."""

import json
import shutil
import tracemalloc

import pytest
import safetensors.torch

import ductile
from ductile import InputError, LossScale, NonFiniteError
from ductile.files.location import locate
from ductile.report.run import read_run
from ductile.run.metrics import Metrics
from tests.support import tiny
from tests.support.runs import Runs, train_here

QUICK = "batch.step_rows=1", "checkpoint.every_steps=1"


@pytest.fixture
def train(runs, alone):
    def train(*overrides, stop=None, accept=False):
        return train_here(alone, runs.recipe, overrides, microbatches=stop, accept_changes=accept)

    return train


def saved_steps(runs):
    return [int(path.name.split("-")[1]) for path in ductile.History(runs.folder / "run").all()]


def refused(result, kind, *words):
    return isinstance(result, kind) and all(word in str(result) for word in words)


@pytest.mark.parametrize("in_the_file", ["", "checkpoint: {keep: 2}"])
def test_what_a_larger_keep_kept_stays_until_a_job_is_told(runs, train, in_the_file):
    runs.recipe.write_text(runs.recipe.read_text() + in_the_file)
    train(*QUICK, "steps=20", "checkpoint.keep=100", stop=4)
    assert "The 4 that are there stay" in train(*QUICK, "steps=20", stop=3)
    train(*QUICK, "steps=20", stop=2)
    assert saved_steps(runs) == [1, 2, 3, 4, 8, 9]
    train(*QUICK, "steps=20", "checkpoint.keep=2", stop=1)
    assert saved_steps(runs) == [9, 10]


def test_an_extension_keeps_the_finished_checkpoint_and_says_how_the_rate_moves(runs, train):
    train(*QUICK, "checkpoint.keep=1")
    said = train(*QUICK, "checkpoint.keep=1", "steps=8", stop=2)
    train(*QUICK, "checkpoint.keep=1", "steps=8")
    assert saved_steps(runs) == [4, 8]
    was, now, last = (f"{runs.metrics('run')[step - 1]['lr']:.2e}" for step in (4, 5, 8))
    assert f"4 to 8 steps. The learning rate was {was} at step 4, is {now} at step 5, and ends at {last}." in said


def test_the_metrics_outlive_their_checkpoints(runs, train):
    train(*QUICK)
    before = (runs.folder / "run/metrics.jsonl").read_bytes()
    for number in (1, 2):
        shutil.rmtree(runs.folder / "run/checkpoints")
        assert f"are kept in {runs.folder}/run/earlier-{number}" in train(*QUICK, stop=1)
    assert (runs.folder / "run/earlier-1/metrics.jsonl").read_bytes() == before
    assert len(read_run(str(runs.folder / "run/earlier-1")).curves["loss"]) == 4 and len(runs.metrics("run")) == 1


@pytest.mark.parametrize(("world", "stop"), [(1, None), (1, 6), (2, None)])
def test_the_last_good_step_is_saved_before_a_non_finite_gradient_ends_the_run(runs, train, world, stop):
    rows = tiny.random_rows(12)
    rows[5] = {"input_ids": [4, 5, 6], "weight": 3e38}
    tiny.write_rows(runs.data, rows)
    settings = "batch.step_rows=4", "data.shuffle=false"
    train(*settings, f"output={runs.folder / 'calm'}", stop=4)
    if world == 1:
        assert refused(train(*settings, stop=stop), NonFiniteError, "step 2")
    else:
        with pytest.raises(NonFiniteError, match="step 2"):
            runs.train("run", world, *settings)
    assert ductile.diff(runs.folder / "run", runs.folder / "calm") == []


def even_rows(runs, name, count, length):
    """A step's targets then say how many rows of which data it had."""
    rows = [{"input_ids": [3 + index] * (length + 1)} for index in range(count)]
    return f"data.train={tiny.write_rows(runs.folder / name, rows)}"


@pytest.mark.parametrize(("stop", "before"), [(12, [6, 6]), (11, [6, 5]), (None, [6, 6, 2])])
@pytest.mark.parametrize("second_stage", [False, True])
def test_epochs_count_passes_over_new_data_and_no_step_mixes_the_two(runs, train, stop, before, second_stage):
    train("epochs=1", even_rows(runs, "a.jsonl", 14, 1), stop=stop)
    settings = ["epochs=1", even_rows(runs, "b.jsonl", 13, 10)]
    if second_stage:
        settings += [f"output={runs.folder / 'second'}", f"checkpoint.resume_from={runs.folder / 'run'}"]
    train(*settings, stop=7, accept=True)
    assert f"Finished {len(before) + 3} steps" in train(*settings)
    lines = runs.metrics("run") + (runs.metrics("second") if second_stage else [])
    assert [line["tokens"] for line in lines] == [*before, 60, 60, 10]


def test_epochs_end_with_the_data_after_a_change_of_step_rows(runs, train):
    data = even_rows(runs, "a.jsonl", 20, 1)
    train("epochs=1", data, stop=9)
    train("epochs=1", data, "batch.step_rows=3", accept=True)
    assert [line["tokens"] for line in runs.metrics("run")] == [6, 3, 3, 3, 3, 2]


def test_a_stage_that_would_have_no_step_is_refused(runs, train):
    train(*QUICK)
    second = f"output={runs.folder / 'second'}", f"checkpoint.resume_from={runs.folder / 'run'}"
    new = even_rows(runs, "b.jsonl", 3, 1)
    for settings in ([new], [new, *second], ["optimizer.lr=1e-3", *second]):
        assert refused(train(*QUICK, *settings, accept=True), InputError, "nothing to train", "`steps` above 4")


@pytest.mark.parametrize("row", [{"labels": [-100, -100]}, {"weight": 0}])
def test_data_without_targets_is_refused(runs, train, row):
    tiny.write_rows(runs.data, [{"input_ids": [4, 5]} | row] * 3)
    assert refused(train(), InputError, "rows.jsonl") and not (runs.folder / "run").exists()


@pytest.mark.parametrize(
    ("settings", "cause", "steps"),
    [
        (("precision=fp16", "steps=2000"), "fp16 overflows even at the smallest loss scale", 21),
        (("optimizer.non_finite=skip", "steps=2000"), "the last 20 gradients were not finite", 20),
        (("precision=fp16", "steps=5"), "no step has updated the model: 5 of the 5", 5),
    ],
)
def test_a_run_that_never_updates_stops_with_the_cause_whatever_its_stops(runs, train, settings, cause, steps):
    tiny.write_rows(runs.data, [{"input_ids": [4, 5, 6], "weight": 3e38}])
    train(*settings, stop=3)
    assert refused(train(*settings), NonFiniteError, cause)
    assert len(runs.metrics("run")) == steps


def test_a_run_whose_steps_meet_no_target_does_not_finish(runs, train):
    tiny.write_rows(runs.data, [{"input_ids": [4, 5], "weight": 0}] * 4 + [{"input_ids": [4, 5]}])
    assert refused(train("batch.step_rows=1", "data.shuffle=false"), ductile.DuctileError, "all 4 had no targets")


def test_the_loss_scale_never_reaches_zero():
    scale = LossScale()
    for _ in range(1100):
        scale = scale.after(overflow=True)
    assert scale.scale == 2**-16


def test_a_model_may_be_spelled_otherwise_or_moved_and_other_weights_are_refused(runs, train, llama, monkeypatch):
    monkeypatch.chdir(runs.folder)
    shutil.copytree(llama, "model")
    train("model=model", stop=1)
    assert "Resuming" in train("model=./model/", stop=1)
    shutil.move("model", "moved")
    assert "Resuming" in train("model=moved", stop=1)
    shutil.move("moved", "tuned")
    weights = safetensors.torch.load_file(llama / "model.safetensors")
    safetensors.torch.save_file({k: v * 1.01 for k, v in weights.items()}, "tuned/model.safetensors", {"format": "pt"})
    assert refused(train("model=tuned", accept=True), InputError, "model was moved and is now tuned")


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja"])
def test_an_edit_in_the_models_folder_is_refused_or_used(runs, train, llama, name):
    folder = shutil.copytree(llama, runs.folder / "model")
    config = json.loads((folder / "config.json").read_text())
    train(f"model={folder}", stop=1)
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "0"}))
    assert "Resuming" in train(f"model={folder}", stop=1)
    (folder / name).write_text(text := json.dumps(config | {"attention_dropout": 0.5}))
    assert refused(train(f"model={folder}"), InputError, f"{name} of {folder} differs", "--accept-changes")
    train(f"model={folder}", stop=1, accept=True)
    assert ductile.Checkpoint(runs.folder / "run").attachment(name) == text.encode()
    assert "Resuming" in train(f"model={folder}", stop=0)


def test_a_long_warm_up_and_a_router_loss_that_is_not_applied_each_get_a_line(ranks, alone, tmp_path):
    runs = Runs(ranks, tmp_path, tiny.save_mixture(tmp_path / "model", "qwen3_moe", router_aux_loss_coef=0.02))
    said = train_here(alone, runs.recipe, ["optimizer.warmup_steps=100"], microbatches=0)
    assert "warm-up of 100 steps is longer than the run's 4, so the learning rate reaches only 4.00e-04" in said
    assert "router_aux_loss_coef of 0.02 is not applied" in said
    said = train_here(alone, runs.recipe, ["moe.balance_loss=0.02", f"output={tmp_path / 'b'}"], microbatches=0)
    assert "warm-up" not in said and "not applied" not in said


@pytest.mark.parametrize("scheme", ["", "dir://"])
def test_the_metrics_are_never_all_in_memory(tmp_path, scheme, monkeypatch):
    """`dir://` stands for a store. Unlike `memory://`, it keeps its files outside this process."""
    import fsspec

    monkeypatch.setitem(fsspec.config.conf, "dir", {"path": "/", "target_protocol": "file"})

    def lines(first, last):
        return ({"step": step, "loss": 1.0, "note": "x" * 50_000} for step in range(first, last + 1))

    (path := tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines(1, 300)))
    metrics = Metrics(locate(output := f"{scheme}{tmp_path}"))
    tracemalloc.start()
    try:
        metrics.rescue(lines(100, 400), 400)
        assert [metrics.line_of(step)["step"] for step in (30, 400)] == [30, 400]
        metrics.resume(400)
        metrics.amend({"step": 400, "loss": 2.0})
        metrics.log({"step": 401, "loss": 3.0})
        metrics.sync()
        curve = read_run(output).curves["loss"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        metrics.close()
    assert curve == [*((step, 1) for step in range(1, 400)), (400, 2), (401, 3)]
    assert peak < path.stat().st_size / 4
