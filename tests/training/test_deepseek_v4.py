import collections
import json
import math
from pathlib import Path

import pytest
import torch
import transformers

import ductile
from ductile import InputError
from tests.models.reference import ROWS, files_in, gradients
from tests.support import tiny
from tests.support.paths import ROOT
from tests.support.runs import Runs, assert_same_run, layout, slow_except, train_here
from tests.support.toy import assert_close, assert_same_bits


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return tiny.save_deepseek_v4(tmp_path_factory.mktemp("v4"))


@pytest.fixture
def runs(ranks, tmp_path, v4):
    return Runs(ranks, tmp_path, v4)


def test_loss_and_gradients_equal_the_stock_models_and_the_indexers_stay_absent(ranks, v4, tmp_path):
    layer = ductile.open_model(str(v4)).module.model.layers[0]
    assert (
        layer.attn_hc.forward.func.__module__
        == layer.ffn_hc.forward.func.__module__
        == "ductile.models.deepseek_v4.connections"
    )
    loss, actual = ranks.run(3, gradients, v4, saving_to=tmp_path / "saved", expert_degree=3, owners=[0, 1, 1, 5])[1]
    expected_loss, expected = tiny.gradients(tiny.load_model(v4), ROWS)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(actual, expected, 2e-5)
    assert not [name for name in actual if "indexer" in name]
    assert_same_bits(files_in(ductile.export(tmp_path / "saved", tmp_path / "exported")), files_in(v4))


KINDS = {
    "muon": ("precision=fp32", "optimizer.name=muon", "indexer_loss=0.5", "moe={balance_loss: 0.1, bias_rate: 0.01}"),
    "random": ("precision=bf16", "init=random", "batch={step_rows: 8, micro_rows: 2}", "indexer_loss=1"),
    "lora": ("precision=fp32", "lora={rank: 3, dropout: 0.1}", "quantize={experts: nf4}"),
    "lora in bf16": ("precision=bf16", "lora={targets: all}", "quantize=nf4", "indexer_loss=1"),
}


@pytest.mark.parametrize(("kind",), slow_except([("muon",)], zip(KINDS)))
def test_any_ranks_and_owners_and_a_mid_window_move_give_the_same_bits(runs, kind):
    settings = "steps=2", "batch.step_rows=4", *KINDS[kind]
    runs.train("unbroken", 1, *settings)
    runs.train("moved", 4, *settings, layout(2, [0, 3, 5]), "recompute=true", stop=3)
    runs.train("moved", 2, *settings, stop=2)
    runs.train("moved", 3, *settings, layout(3, [0, 1, 1, 5]))
    assert_same_run(runs, "moved")


def test_the_indexer_loss_is_the_divergence_on_the_chosen_blocks_and_trains_only_the_indexer(ranks, tmp_path, v4):
    rows = [{"input_ids": list(range(5, 96, 7))}, {"input_ids": list(range(90, 9, -9))}]
    runs, settings = (
        Runs(ranks, tmp_path, v4, [*rows, *rows]),
        ("batch={step_rows: 4, micro_rows: 2}", "data.shuffle=false"),
    )
    runs.train("on", 1, *settings, "indexer_loss=0.5", "moe.balance_loss=0.1", stop=1)
    runs.train("off", 1, *settings, "moe.balance_loss=0.1", stop=1)
    on, off = runs.tensors("on", "window/"), runs.tensors("off", "window/")
    assert_same_bits({name: on.pop(name) for name in off}, off)

    stock, seen, total = tiny.load_model(v4), {}, 0.0
    attention = stock.model.layers[1].self_attn
    indexer = attention.compressor.indexer
    indexer.register_forward_pre_hook(lambda _, args: (args[0].detach(), args[1].detach(), *args[2:]))
    for module in (attention, indexer, indexer.scorer):
        module.register_forward_hook(lambda module, _, output: seen.update({module: output}))
    lengths = [len(row["input_ids"]) for row in rows]
    for row, length in zip(rows, lengths, strict=True):
        stock(torch.tensor([row["input_ids"]]), use_cache=False)
        for token in range(length):
            if blocks := [block for block in seen[indexer][0, token].tolist() if block >= 0]:
                mass = seen[attention][1][0, :, token, length:].detach().sum(dim=0)[blocks]
                predicted = seen[indexer.scorer][0, token, blocks].log_softmax(dim=0)
                total = total + torch.nn.functional.kl_div(predicted, mass / mass.sum(), reduction="sum")
    term = total / sum(lengths)
    (0.5 * (sum(lengths) - 2) * term).backward()
    assert_close(on, {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}, 1e-4)

    runs.train("on", 2, *settings, "indexer_loss=0.5", "moe.balance_loss=0.1", stop=1)
    runs.train("off", 2, *settings, "moe.balance_loss=0.1", stop=1)
    assert runs.metrics("on")[0]["indexer_loss"] == pytest.approx(term.item(), rel=1e-4)
    assert runs.metrics("on")[0]["balance_loss"] == runs.metrics("off")[0]["balance_loss"]


def test_a_recipe_in_which_the_indexers_cannot_learn_is_refused(runs, llama):
    with pytest.raises(InputError, match="would train nothing"):
        runs.train("run", 1, "lora.targets=experts", "indexer_loss=1")
    with pytest.raises(InputError, match="learn nothing without indexer_loss"):
        runs.train("run", 1, "lora.targets=indexer.*")
    with pytest.raises(InputError, match="has no indexer"):
        runs.train("run", 1, f"model={llama}", "indexer_loss=1")


def test_random_weights_spread_the_tokens_evenly_over_distinct_experts(v4):
    first, again, other = (
        ductile.open_model(str(v4), random_seed=seed).module.model.layers[0].mlp.gate.tid2eid for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert (first[:, 0] != first[:, 1]).all()
    assert first[:100].flatten().bincount().tolist() == [40] * 5


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_example_learns_far_more_than_letter_frequencies_and_generates_in_transformers(
    alone, tmp_path, monkeypatch
):
    monkeypatch.chdir(ROOT)
    said = train_here(alone, Path("examples/pretrain-v4.yaml"), [f"output={tmp_path}"])
    metrics = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    lines = Path("examples/data/speeches-eval.jsonl").read_text().splitlines()
    counts = collections.Counter(b"".join(json.loads(line)["text"].encode() for line in lines))
    entropy = -sum(n * math.log(n / counts.total()) for n in counts.values()) / counts.total()
    generate = transformers.pipeline("text-generation", str(ductile.export(tmp_path, tmp_path / "export")))
    text = generate("The people of the ", max_new_tokens=60, do_sample=False)[0]["generated_text"]
    print(said, f"unigram entropy {entropy}", metrics[-1], text, sep="\n")
    assert metrics[-1]["eval_loss"] < 0.7 * entropy
    words = set(Path("examples/data/speeches-train.jsonl").read_text().split())
    assert sum(word in words for word in text.split()[4:]) >= 6
