"""Reduction progress as a record: what is saved, and what `background` sees of it."""

from collections import namedtuple
from dataclasses import replace
from threading import Event

import pytest
import torch

import ductile
from ductile import ReductionProgress, StateError


@pytest.fixture
def reduced(alone):
    module = torch.nn.Linear(2, 1, bias=False)
    stages = [ductile.Stage(alone, ["weight"]), ductile.Stage(alone, ["weight"], "weighted_mean")]
    return module, ductile.ReductionPlan(module, stages, alone).run([True, 2], {"weight": torch.full((1, 2), 6.0)})


@pytest.mark.parametrize("shares", [(), (True,), (True, 2, 2), (1, 2), (True, True), (True, -1.0)])
def test_progress_with_wrong_shares_is_neither_saved_nor_loaded(reduced, shares, tmp_path, monkeypatch):
    module, progress = reduced
    wrong = replace(progress, shares=shares)
    with pytest.raises(StateError, match=r"contributions for 2 stages|stage \d is a"):
        wrong.save(tmp_path / "progress")
    with monkeypatch.context() as patch:
        patch.setattr(ReductionProgress, "check", lambda _: None)
        wrong.save(tmp_path / "progress")
    with pytest.raises(StateError, match=r"contributions for 2 stages|stage \d is a"):
        ReductionProgress.load(tmp_path / "progress", module)


def test_background_sees_every_kind_of_record_as_it_was_at_the_call(reduced):
    _, progress = reduced
    tensor, go = progress.gradients["weight"], Event()
    held = progress, ductile.Gradients({"w": tensor}, ductile.Totals()), ductile.ParameterState(1, {"m": tensor})
    future = ductile.background(lambda held: go.wait(60) and held, namedtuple("Held", "a b c")(*held))
    tensor.zero_()
    progress.previous["weight"].zero_()
    go.set()
    seen = future.result()
    assert [t.tolist() for t in (seen.a.gradients["weight"], seen.b.pieces["w"], seen.c.tensors["m"])] == [[[3, 3]]] * 3
    assert seen.a.previous["weight"].tolist() == [[6, 6]]
    assert seen.a.contract == progress.contract


def test_every_error_is_exported():
    errors = {name for name, value in vars(ductile.errors).items() if name.endswith("Error")}
    assert "RankError" in errors
    assert errors <= set(ductile.__all__)
