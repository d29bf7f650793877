"""Short training runs that `test_lowest_versions.py` runs in its environment. The rest of the suite has longer ones."""

import pytest

import ductile
from tests.support import tiny
from tests.support.runs import Runs, assert_same_run, layout


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", ("precision=bf16", "optimizer.name=muon")),
        ("deepseek_v3", ("moe={balance_loss: 0.1, bias_rate: 0.01}",)),
        ("qwen3_moe", ("precision=bf16", "quantize=nf4", "lora={rank: 3, targets: [attention, experts]}")),
    ],
    ids=["dense", "mixture", "LoRA"],
)
def test_a_run_that_stops_and_resumes_on_other_ranks_has_the_same_bits_and_exports(ranks, tmp_path, kind, settings):
    mixture = kind in tiny.MIXTURES
    model = (tiny.save_mixture if mixture else tiny.save_model)(tmp_path / "model", kind, attention_dropout=0.1)
    runs, settings = Runs(ranks, tmp_path, model), (*settings, "steps=2")
    runs.train("unbroken", 1, *settings)
    assert "Stopped inside step" in runs.train("moved", 2, *settings, "recompute=true", stop=8)
    assert "Finished" in runs.train("moved", 3, *settings, *[layout(3, [0, 1, 1, 5])] * mixture)
    assert_same_run(runs, "moved")

    exported = ductile.export(tmp_path / "moved", tmp_path / "exported", merge="quantize=nf4" in settings)
    before, after = (tiny.load_model(folder).state_dict() for folder in (model, exported))
    assert before.keys() == after.keys() and not all(before[key].equal(after[key]) for key in before)
