"""Held-out rows, when a run evaluates, its samples, its best checkpoint and early stopping."""

import json
import signal
from collections import Counter

import pytest
import torch
import transformers

import ductile
from ductile.training.evaluation import Evaluator
from tests.data.support import chat, jsonl, save_chat_model, tokenizer
from tests.support import tiny
from tests.support.runs import Runs, assert_same_run


def tokens(rows):
    return [tuple(row.input_ids.tolist()) for row in rows.rows]


def test_held_out_rows_are_never_trained_on_and_do_not_depend_on_the_seed(tmp_path, llama):
    runs = Runs(None, tmp_path, llama, tiny.random_rows(30))
    everything = tokens(ductile.open_data(runs.recipe).train)
    share, count = (
        ductile.open_data(runs.recipe, overrides=keys) for keys in (["data.holdout=0.1"], ["data.holdout=3", "seed=5"])
    )
    held = tokens(share.evaluation[""])
    assert len(held) == 3 and held == tokens(count.evaluation[""]) and held != everything[-3:]
    assert tokens(share.train) == [row for row in everything if row not in held]
    with pytest.raises(ductile.InputError, match=r"data\.holdout takes 30 rows of .* which has 30"):
        ductile.open_data(runs.recipe, overrides=["data.holdout=30"])


@pytest.mark.parametrize("pack", ["false", "true"])
@pytest.mark.parametrize("length", ["8", "auto"])
def test_no_text_has_rows_on_both_sides_of_a_holdout(tmp_path, pack, length):
    unit = 3 if length == "8" else 300
    texts = [letter * (unit * (1 + number % 4)) for number, letter in enumerate("abcdefgjklmn")]
    runs = Runs(None, tmp_path, save_chat_model(tmp_path / "model", max_position_embeddings=512))
    runs.data.write_text(jsonl(*({"text": text} for text in texts)))
    data = ductile.open_data(
        runs.recipe, overrides=["data.holdout=0.3", f"data.pack={pack}", f"data.max_length={length}"]
    )
    train, held = (
        Counter(tokenizer().decode(sum(tokens(rows), ()), skip_special_tokens=True))
        for rows in (data.train, data.evaluation[""])
    )
    assert train + held == Counter("".join(texts)) and not train.keys() & held.keys()
    assert 0.2 < held.total() / (train + held).total() < 0.4
    assert any(row.documents for row in data.train.rows) == (pack == "true")


def test_of_one_long_text_the_end_is_held_out(tmp_path):
    runs = Runs(None, tmp_path, save_chat_model(tmp_path / "model"))
    runs.data.write_text(jsonl({"text": "abcdefg" * 9}))
    whole, parted = (
        ductile.open_data(runs.recipe, overrides=["data.max_length=8", *keys]) for keys in ([], ["data.holdout=2"])
    )
    assert (tokens(parted.train), tokens(parted.evaluation[""])) == (tokens(whole.train)[:-2], tokens(whole.train)[-2:])


def test_each_named_source_is_evaluated_at_the_start_and_at_each_epochs_end(ranks, tmp_path, llama):
    runs, rows = (
        Runs(ranks, tmp_path, llama, tiny.random_rows(14)),
        {"a": tiny.random_rows(3, 1), "b": tiny.random_rows(4, 2)},
    )
    sources = json.dumps(
        [{"name": name, "path": str(tiny.write_rows(tmp_path / f"{name}.json", rows[name]))} for name in rows]
    )
    runs.train(
        "run", 2, f"data.eval={sources}", "data.holdout=2", "epochs=2.2", "optimizer={warmup_steps: 0.3, lr: 0.5}"
    )
    lines, stock = runs.metrics("run"), tiny.load_model(llama)
    assert [(line["epoch"], "eval_loss" in line) for line in lines] == [(0.5, 0), (1, 1), (1.5, 0), (2, 1), (2.5, 1)]
    assert [line["lr"] for line in lines[:3]] == [0.25, 0.5, 0.5]
    assert sum(line["all_tokens"] for line in lines[:2]) == sum(
        map(len, ductile.open_data(runs.recipe, overrides=["data.holdout=2"]).train.rows)
    )
    first = lines[0]["initial"]
    for name in rows:
        assert first[f"eval_loss/{name}"] == pytest.approx(tiny.mean_loss(stock, rows[name]).item(), rel=1e-5)
    parts = [first[f"eval_loss/{name}"] for name in ("a", "b", "holdout")]
    assert min(parts) < first["eval_loss"] < max(parts)


def test_token_accuracy_is_the_share_of_targets_that_are_most_likely(ranks, tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama", vocab_size=1300, tie_word_embeddings=False)
    ids, stock = [5], tiny.load_model(model)
    for place in range(12):
        ids.append(int(stock(input_ids=torch.tensor([ids])).logits[0, -1].topk(2).indices[int(place % 4 == 0)]))
    runs = Runs(ranks, tmp_path, model, [{"input_ids": ids}])
    runs.train("run", 1, "steps=1")
    assert runs.metrics("run")[0]["token_accuracy"] == 0.75


def test_samples_are_what_the_export_answers(ranks, tmp_path):
    model = save_chat_model(tmp_path / "model")
    runs = Runs(ranks, tmp_path, model, [chat("hi", "yes")] * 6)
    keys = (
        "logging.samples={prompts: [hi, [{role: user, content: 'no'}]], max_new_tokens: 5}",
        "optimizer={lr: 0.03}",
        "steps=8",
    )
    runs.train("unbroken", 1, *keys)
    runs.train("moved", 3, *keys)
    assert_same_run(runs, "moved")
    stock = transformers.AutoModelForCausalLM.from_pretrained(ductile.export(tmp_path / "moved", tmp_path / "export"))
    for sample in runs.metrics("moved")[-1]["samples"]:
        inputs = tokenizer().apply_chat_template(
            chat(sample["prompt"])["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        answer = stock.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
        assert sample["answer"] == tokenizer().decode(answer) == "yes<end>"


SCORES = [None, 5.0, 3.0, 4.0, 2.95, 6.0, 7.0, 1.0, 8.0]


class Scripted:
    def on_evaluation(self, run, metrics):
        metrics["eval_score"] = SCORES[run.step]


@pytest.fixture
def watched(tmp_path, llama):
    keys = ["steps=8", "batch.step_rows=2", "data.holdout=2", "logging.eval_every_steps=1", "best.metric=eval_score"]
    keys.append("best.goal=min")
    keys += ["checkpoint={keep: 1, keep_best: true}", "early_stopping={patience: 4, min_delta: 0.1}"]
    recipe = Runs(None, tmp_path, llama).recipe

    def train(name, *more, **options):
        return ductile.train(
            recipe, None, [Scripted()], overrides=[*keys, f"output={tmp_path / name}", *more], **options
        )

    return train


def test_the_best_step_and_the_patience_survive_resumes(watched, tmp_path, command):
    unbroken = watched("unbroken")
    assert (unbroken.finished, unbroken.step, unbroken.best.name) == (True, 6, "step-00000004-microbatch-0000")
    assert ductile.History(tmp_path / "unbroken").all() == [unbroken.best, unbroken.checkpoint]
    for _ in range(3):
        assert not watched("moved", stop_after_microbatches=3).finished
    moved = watched("moved")
    assert ductile.diff(moved.checkpoint, unbroken.checkpoint) == ductile.diff(moved.best, unbroken.best) == []
    assert watched("moved").step == 6

    code, said, _ = command("export", tmp_path / "moved", tmp_path / "export", "--best")
    name, stock = "model.norm.weight", tiny.load_model(tmp_path / "export")
    assert code == 0 and torch.equal(
        stock.get_parameter(name), ductile.Checkpoint(moved.best).tensor(f"weights/{name}")
    )
    assert moved.best.name in said

    longer = watched("moved", "early_stopping.patience=5")
    assert (longer.step, longer.best.name) == (8, "step-00000007-microbatch-0000")
    assert ductile.History(tmp_path / "moved").all() == [longer.best, longer.checkpoint]


def test_an_evaluation_that_a_signal_cuts_short_still_counts_once(watched, tmp_path, monkeypatch):
    calls, run = [], Evaluator.run

    def interrupted(self, must_stop):
        if len(calls) in (0, 5):  # before the first step, and at the fourth
            signal.raise_signal(signal.SIGTERM)
        calls.append(self)
        return run(self, must_stop)

    monkeypatch.setattr(Evaluator, "run", interrupted)
    assert [watched("cut").step for _ in range(2)] == [0, 4]
    assert ductile.best_checkpoint(tmp_path / "cut").name.startswith("step-00000002")
    assert watched("cut", stop_after_microbatches=0).best == ductile.best_checkpoint(tmp_path / "cut")
    result = watched("cut")
    assert (result.step, result.best.name, len(calls)) == (6, "step-00000004-microbatch-0000", 9)
    assert "initial" in json.loads((tmp_path / "cut/metrics.jsonl").read_text().splitlines()[0])


def test_a_metric_that_no_evaluation_has_is_refused_before_training(watched, tmp_path):
    with pytest.raises(
        ductile.InputError, match=r"best\.metric is eval_acc, and an evaluation has the metrics .*eval_loss"
    ):
        watched("run", "best.metric=eval_acc")
    assert ductile.History(tmp_path / "run").all() == []
    watched("run", "checkpoint.keep_best=false", "steps=3")
    with pytest.raises(ductile.InputError, match=r"best step of .* is 2.*keep_best"):
        ductile.best_checkpoint(tmp_path / "run")
