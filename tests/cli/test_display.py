import io
import sys

import pytest

from ductile.cli import display
from ductile.cli.display import TrainingDisplay

STEP = {"step": 3, "loss": 1.5, "grad_norm": 2.0, "lr": 1e-4, "tokens": 45, "weight": 45.0, "all_tokens": 9000}
STEP |= {"epoch": 0.25, "seconds": 2.0, "update_seconds": 0.1, "peak_memory_mb": 900.0, "mfu": 0.31}


@pytest.fixture
def shown(capsys):
    reporter = TrainingDisplay()

    def lines(metrics):
        reporter.step(metrics, 40)
        return capsys.readouterr().out.splitlines()

    return lines


def test_a_step_shows_all_tokens_and_the_objectives_metrics(shown):
    own = {"reward_accuracy": 0.75, "reward_margin": 2e-5, "chosen_reward": 1.0, "note": "text", "list": [1]}
    assert shown(STEP | own | {"initial": {"step": 0, "eval_loss": 9.0}}) == [
        "step  3/40  loss 1.5000  reward_accuracy 0.7500  reward_margin 2e-05  grad_norm 2.000  lr 1.00e-04  "
        "epoch 0.25  4,500 tokens/s  MFU 31.0%  0:01:14 left"
    ]


def test_the_time_left_goes_by_the_clock_so_it_includes_evaluations_and_saves(shown, monkeypatch):
    for step, now, ending in ((3, 500, "0:01:14 left"), (10, 570, "0:05:00 left"), (40, 900, "MFU 31.0%")):
        monkeypatch.setattr(display.time, "monotonic", lambda now=now: now)
        assert shown(STEP | {"step": step})[0].endswith(ending)


def test_an_evaluation_has_a_line_for_each_source_also_before_the_first_step(shown):
    evaluation = {"eval_loss": 2.0, "eval_kl": 0.5, "eval_loss/web": 3.0, "eval_kl/web": 0.25}
    lines = ["eval_loss 2.0000  eval_kl 0.5000", "eval_loss/web 3.0000  eval_kl/web 0.2500"]
    assert shown({"step": 0} | evaluation) == [f"step  0/40  {line}" for line in lines]
    assert shown(STEP | evaluation)[1:] == [f"step  3/40  {line}" for line in lines]
    assert shown({"step": 0, "eval_loss": None}) == ["step  0/40  eval_loss none"]


def test_a_step_without_an_update_says_why(shown):
    assert "skipped: the gradient was not finite  epoch" in shown(STEP | {"skipped": True, "grad_norm": None})[0]
    assert "no targets with weight" in shown(STEP | {"loss": None, "grad_norm": None, "token_accuracy": None})[0]


SAMPLE = {"prompt": "[red]a[/] :smile:", "answer": "\x1b[2J\r\u202e https://a.b/?q=é\nstep 9/40"}


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize(("encoding", "letter"), [("utf-8", "é"), ("ascii", "\\xe9")])
def test_samples_stay_text(monkeypatch, terminal, encoding, letter):
    stream = io.TextIOWrapper(raw := io.BytesIO(), encoding, write_through=True)
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr("rich._console", None)
    reporter = TrainingDisplay()
    reporter.progress(0, 40)
    reporter.step({"step": 0, "samples": [SAMPLE]}, 40)
    reporter.close()
    text = raw.getvalue().decode()
    assert "  prompt 1 | [red]a[/] :smile:\n" in text and "           | step 9/40\n" in text
    assert f"  answer 1 | \\x1b[2J\\r\\u202e https://a.b/?q={letter}\n" in text
