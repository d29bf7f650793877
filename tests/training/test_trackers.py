import json
import signal
import sys
import threading
from unittest import mock

import psutil
import pytest

import ductile
from ductile.training.callbacks import trackers
from ductile.training.steps import Steps
from tests.data.support import save_chat_model
from tests.support.jobs import DUCTILE, Job
from tests.support.runs import Runs

PROMPT = "![x](y)\n# <b>"


class Extras:
    def on_step(self, run, metrics):
        return {"stage": "warm *up*", "norms": {"head": 2.0}, "counts": [1, 2], "nothing": None}


@pytest.fixture
def sampling(tmp_path):
    """Trains one step, with evaluations, samples and a callback's metrics of every type."""
    runs = Runs(None, tmp_path, save_chat_model(tmp_path / "model"))
    keys = ["steps=1", "data.holdout=2", f"logging.samples={json.dumps({'prompts': [PROMPT], 'max_new_tokens': 2})}"]
    return lambda *more: ductile.train(runs.recipe, callbacks=[Extras()], overrides=[*keys, *more]).metrics


def test_tensorboard_gets_each_step_once_also_after_a_kill(runs, command):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    arguments = "train", runs.recipe, f"logging.tensorboard={runs.folder}/board", "checkpoint={every_steps: 1, keep: 9}"
    assert command(*arguments, "--stop-after-microbatches", 18)[0] == 0
    (ductile.History(runs.folder / "run").newest() / "manifest.json").unlink()
    assert "Resuming after step 2" in command(*arguments)[1]
    events = reader.EventAccumulator(str(runs.folder / "board")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in runs.metrics("run")])


def test_tensorboard_gets_step_0_and_texts_that_its_markdown_leaves_alone(sampling, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.plugin_util import markdown_to_safe_html

    line = sampling(f"logging.tensorboard={tmp_path}/board")
    board = reader.EventAccumulator(str(tmp_path / "board")).Reload()
    losses = {event.step: event.value for event in board.Scalars("eval_loss")}
    assert losses == pytest.approx({0: line["initial"]["eval_loss"], 1: line["eval_loss"]})
    assert board.Scalars("norms/head")[0].value == 2 and board.Tensors("stage/text_summary")
    samples = board.Tensors("samples/1/text_summary")
    shown = markdown_to_safe_html(samples[0].tensor_proto.string_val[0])
    assert [event.step for event in samples] == [0, 1] and shown.startswith("<pre><code>![x](y)\n# &lt;b&gt;\n")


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
    wandb.return_value.finish.assert_called_once_with(exit_code=0)


def test_wandb_gets_the_name_step_0_samples_and_texts(sampling, wandb):
    line = sampling("logging.wandb=project", "logging.run_name=first try")
    before, after = (call.args[0] for call in wandb.return_value.log.call_args_list)
    assert wandb.call_args.kwargs["name"] == "first try"
    assert (before["step"], before["eval_loss"]) == (0, line["initial"]["eval_loss"])
    assert after["samples"].data == [[1, PROMPT, line["samples"][0]["answer"]]]
    assert (after["stage"], after["norms/head"]) == ("warm *up*", 2)
    assert after["all_tokens_per_second"] == line["all_tokens"] / line["seconds"]
    assert not [name for name in after if name.startswith(("initial", "counts", "nothing"))]


@pytest.mark.parametrize(("trouble", "code"), [(ductile.NonFiniteError("no"), 1), (signal.SIGTERM, 143)])
def test_wandb_gets_the_exit_code(runs, command, wandb, monkeypatch, trouble, code):
    take = Steps.take

    def troubled(*arguments):
        if isinstance(trouble, Exception):
            raise trouble
        signal.raise_signal(trouble)
        return take(*arguments)

    monkeypatch.setattr(Steps, "take", troubled)
    assert command("train", runs.recipe, "logging.wandb=project")[0] == code
    wandb.return_value.finish.assert_called_once_with(exit_code=code)


@pytest.mark.parametrize("method", ["log", "finish"])
def test_a_tracker_that_never_answers_does_not_hold_up_the_job(runs, command, wandb, monkeypatch, method):
    for limit in ("ANSWER_SECONDS", "UPLOAD_SECONDS"):
        monkeypatch.setattr(trackers, limit, 0.3)
    released = threading.Event()
    getattr(wandb.return_value, method).side_effect = lambda *_, **__: released.wait()
    code, out, _ = command("train", runs.recipe, "logging.wandb=project")
    released.set()
    assert (code, out.count("it gave no answer"), len(runs.metrics("run"))) == (0, 1, 4)
    assert wandb.call_args.kwargs["settings"].finish_timeout == 0.3


def test_a_missing_extra_is_refused_before_anything_is_written(runs, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    code, _, err = command("train", runs.recipe, "logging.wandb=project")
    assert (code, "needs the `wandb` package" in err, (runs.folder / "run").exists()) == (2, True, False)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # which names the process that an earlier test has started
    return {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"} | {
        f"WANDB_{name}": str(tmp_path) for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR")
    }


@pytest.mark.slow
def test_wandb_itself_takes_the_metrics_and_samples_offline(sampling, offline, tmp_path, monkeypatch, capsys):
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    line = sampling("logging.wandb=project")
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert "failed" not in capsys.readouterr().out
    assert json.dumps(line["loss"]).encode() in record.read_bytes()
    tables = [json.loads(path.read_text())["data"] for path in record.parent.rglob("*.table.json")]
    assert [[1, PROMPT, line["samples"][0]["answer"]]] in tables


def _with_little_patience():
    trackers.ANSWER_SECONDS = trackers.UPLOAD_SECONDS = 2.0


@pytest.mark.slow
def test_a_job_ends_although_wandbs_own_process_is_frozen(runs, offline):
    script = f"from {__name__} import _with_little_patience as p; p(); from ductile.cli.main import main; main()"
    arguments = "train", runs.recipe, "logging.wandb=project", "steps=100000"
    with Job([sys.executable, "-c", script, *arguments], runs.folder / "run", offline, cold=True) as job:
        job.until_it_trains()
        (service,) = (child for child in psutil.Process(job.process.pid).children() if "wandb" in child.name())
        service.suspend()
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 143
    assert "it gave no answer" in job.out and "Stopped" in job.out and "Traceback" not in job.err
    assert not service.is_running() or service.status() == psutil.STATUS_ZOMBIE


def _break_the_step_and_print_exit_codes():
    run = mock.Mock(finish=lambda exit_code: print(f"W&B got {exit_code}", flush=True))
    mock.patch("wandb.init", return_value=run).start()
    mock.patch.object(Steps, "take", side_effect=ZeroDivisionError).start()


@pytest.mark.slow
def test_wandb_gets_the_exit_code_when_the_watchdog_ends_the_ranks(runs):
    command = [*DUCTILE, "train", runs.recipe, "logging.wandb=project", "--ranks", 2, "--max-restarts", 0]
    with Job(command, plant=_break_the_step_and_print_exit_codes) as job:
        assert job.wait() == 1
    assert "W&B got 1" in job.out and "ZeroDivisionError" in job.err
