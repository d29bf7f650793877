import json

import pytest
import safetensors.torch
import torch
import transformers

import ductile
from ductile.files.reader import TensorFile
from ductile.training.machine import emulates
from tests.models.reference import ROWS, files_in, gradients
from tests.support import tiny
from tests.support.paths import ROOT
from tests.support.runs import Runs
from tests.support.toy import assert_close, assert_same_bits

# The other three have experts and routers of the same forms.
QUICK = "mixtral", "deepseek_v3", "gpt_oss"


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in tiny.MIXTURES])
def test_on_uneven_owners_gradients_equal_the_stock_models_and_export_returns_the_input(ranks, kind, tmp_path):
    folder = tiny.save_mixture(tmp_path / "model", kind)
    layout = {"expert_degree": 3, "owners": [0, 1, 1, 5]}
    loss, actual = ranks.run(3, gradients, folder, saving_to=tmp_path / "saved", **layout)[1]
    expected_loss, expected = tiny.gradients(tiny.load_model(folder), ROWS)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(actual, expected, 1e-5)
    assert_same_bits(files_in(ductile.export(tmp_path / "saved", tmp_path / "exported")), files_in(folder))


def keys_read_and_experts_held(group, folder, saving_to):
    keys, read = set(), TensorFile.read
    opened = ductile.open_model(str(folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorFile, "read", lambda file, key, *rest: keys.add(key) or read(file, key, *rest))
        model = ductile.shard(opened.module, group, weights=opened.weights, expert_degree=3)
    ductile.save(saving_to, model, attachments=opened.files)
    held = model.pieces["model.layers.1.mlp.experts.gate_up_proj"].unique().tolist()
    return sorted({int(key.split(".")[-3]) for key in keys if ".experts." in key}), held


def test_each_owner_reads_and_holds_only_its_own_experts(ranks, tmp_path):
    folder = tiny.save_mixture(tmp_path / "model", "mixtral")
    tensors = {k: t.fill_(int(k.split(".")[-3]) + 1) if ".experts." in k else t for k, t in files_in(folder).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    results = ranks.run(3, keys_read_and_experts_held, folder, tmp_path / "saved")
    assert results == [([0, 1], [1, 2]), ([2, 3], [3, 4]), ([4], [5])]
    assert_same_bits(files_in(ductile.export(tmp_path / "saved", tmp_path / "exported")), tensors)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_granite_loads_on_3_ranks_matches_transformers_and_trains(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "deadline_seconds", 1200)
    name, speech = (
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        ROOT / "examples/data/speeches-eval.jsonl",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [{"input_ids": tokenizer(json.loads(line)["text"]).input_ids} for line in speech.read_text().splitlines()]
    # Emulated bf16 matmuls are too slow for a model of this size.
    precision, dtype = ("fp32", torch.float32) if emulates("bf16") else ("bf16", torch.bfloat16)
    with torch.no_grad():
        expected = tiny.mean_loss(tiny.load_model(name, dtype), rows).item()

    runs = Runs(ranks, tmp_path, name, rows)
    settings = f"precision={precision}", "layout.expert=all", "data.max_length=1024", f"data.eval={runs.data}"
    settings += (
        "steps=3",
        "freeze=['*embed_tokens*', 'model.layers.?.*', 'model.layers.1?.*']",
    )
    said = runs.train("still", 3, *settings, "steps=1", "optimizer={lr: 0}", "batch.step_rows=3")
    runs.train("trained", 3, *settings, "optimizer={lr: 1.0e-4}", "batch.step_rows=3")
    loaded, trained = runs.metrics("still")[0]["eval_loss"], runs.metrics("trained")[-1]["eval_loss"]
    print(f"transformers {expected}, loaded {loaded}, trained {trained}")
    assert "[0, 11, 22, 32] in every layer" in said
    assert loaded == pytest.approx(expected, rel=2**-8)
    assert trained < loaded - 0.01
