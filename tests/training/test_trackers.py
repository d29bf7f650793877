import json
import sys
from unittest import mock

import pytest

import ductile


def test_tensorboard_gets_each_step_once_also_after_a_kill(runs, command):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    arguments = "train", runs.recipe, f"logging.tensorboard={runs.folder}/board", "checkpoint={every_steps: 1, keep: 9}"
    assert command(*arguments, "--stop-after-microbatches", 18)[0] == 0
    (ductile.History(runs.folder / "run").newest() / "manifest.json").unlink()
    assert "Resuming after step 2" in command(*arguments)[1]
    events = reader.EventAccumulator(str(runs.folder / "board")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in runs.metrics("run")])


@pytest.fixture
def wandb(monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "init", mock.create_autospec(wandb.init, return_value=mock.create_autospec(wandb.Run)))
    return wandb.init


def test_the_jobs_of_a_run_continue_one_wandb_run(runs, command, wandb):
    for more in (["--stop-after-microbatches", 9], [], ["seed=-1"], [f"output={runs.folder}/other", "steps=1"]):
        command("train", runs.recipe, "logging.wandb=project", *more)
    first, resumed, other = (call.kwargs["id"] for call in wandb.call_args_list)
    assert first == resumed != other
    logged = [call.args[0] for call in wandb.return_value.log.call_args_list[:4]]
    assert [(line["step"], line["loss"]) for line in logged] == [(m["step"], m["loss"]) for m in runs.metrics("run")]
    assert wandb.return_value.finish.call_count == 3


def test_a_tracker_that_fails_does_not_stop_the_run(runs, command, wandb):
    wandb.return_value.log.side_effect = ConnectionError("it is down")
    code, out, _ = command("train", runs.recipe, "logging.wandb=project")
    assert (code, out.count("goes on without it: it is down"), len(runs.metrics("run"))) == (0, 1, 4)


def test_a_missing_extra_is_refused_before_anything_is_written(runs, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    code, _, err = command("train", runs.recipe, "logging.wandb=project")
    assert (code, "needs the `wandb` package" in err, (runs.folder / "run").exists()) == (2, True, False)


@pytest.mark.slow
def test_wandb_itself_takes_the_metrics_offline(runs, command, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": str(runs.folder)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    code, out, _ = command("train", runs.recipe, "logging.wandb=project")
    (record,) = runs.folder.glob("wandb/offline-run-*/*.wandb")
    assert (code, "failed" in out) == (0, False)
    assert json.dumps(runs.metrics("run")[-1]["loss"]).encode() in record.read_bytes()
