"""The example recipes on the real SmolLM2-135M: each learns, and its export gives the logged figure in transformers.

With `-s`, these tests print the figures that docs/post-training.md quotes.
"""

import contextlib
import json
import math
from collections import Counter

import pytest
import torch
import transformers
import yaml

import ductile
from tests.objectives import reference
from tests.support.paths import ROOT
from tests.support.runs import train_here

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def in_the_root(monkeypatch, ranks):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(ranks, "deadline_seconds", 1200)
    with torch.no_grad():
        yield


def train_in_the_root(group, *job):
    with contextlib.chdir(ROOT):
        return train_here(group, *job)


def run(ranks, folder, name):
    """Return the first and the last evaluation, and the export."""
    said = ranks.run(2, train_in_the_root, ROOT / f"examples/{name}.yaml", [f"output={folder}/run"])[0]
    assert isinstance(said, str), said
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    print(name, lines[0]["initial"], lines[-1])
    return lines[0]["initial"], lines[-1], ductile.export(folder / "run", folder / "export")


def held_out(data):
    return [json.loads(line) for line in (ROOT / f"examples/data/{data}-eval.jsonl").read_text().splitlines()]


def load(name, folder):
    """With the weights rounded to the run's precision, as its forward pass had them."""
    precision = yaml.safe_load((folder / "run/recipe.resolved.yaml").read_text())["precision"]
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[precision]
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).float()


def test_dpo_raises_held_out_preference_accuracy(ranks, tmp_path):
    first, last, export = run(ranks, tmp_path, "dpo")
    assert (first["eval_reward_accuracy"], first["eval_loss"]) == pytest.approx((0.5, math.log(2)))
    assert last["eval_reward_accuracy"] >= 0.9

    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    trained, start = load(export, tmp_path), load(INSTRUCT, tmp_path)

    def reward(prompt, answer):
        before = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.encode(answer[0]["content"] + "<|im_end|>")
        return 0.1 * (reference.answer_logs(trained, before, ids) - reference.answer_logs(start, before, ids)).sum()

    pairs = held_out("pairs")
    margins = torch.stack([reward(p["prompt"], p["chosen"]) - reward(p["prompt"], p["rejected"]) for p in pairs])
    assert (margins > 0).float().mean().item() == pytest.approx(last["eval_reward_accuracy"], abs=1.01 / len(pairs))
    print(margins.mean(), (margins > 0).float().mean())
    assert margins.mean().item() == pytest.approx(last["eval_reward_margin"], rel=0.05)


def test_a_classifier_beats_the_majority_class(ranks, tmp_path):
    _, last, export = run(ranks, tmp_path, "classify")
    rows = held_out("eras")
    assert last["eval_accuracy"] >= 0.25 + max(Counter(row["label"] for row in rows).values()) / len(rows)

    answers = transformers.pipeline("text-classification", str(export), dtype=torch.float32)([r["text"] for r in rows])
    right = sum(answer["label"] == row["label"] for answer, row in zip(answers, rows, strict=True))
    print(right / len(rows))
    assert right == pytest.approx(last["eval_accuracy"] * len(rows), abs=1.01)


def test_distilling_lowers_the_held_out_kl(ranks, tmp_path):
    first, last, export = run(ranks, tmp_path, "distill")
    assert last["eval_kl"] < 0.7 * first["eval_kl"]

    rows = ductile.open_data("examples/distill.yaml").evaluation[""].rows
    student, teacher, each = load(export, tmp_path), load(INSTRUCT, tmp_path), []
    for row in rows:
        ids, targets = row.input_ids.tolist(), torch.from_numpy(row.labels[1:] != -100)
        ours, theirs = (reference.logits_of(model, ids)[:-1].log_softmax(dim=1) for model in (student, teacher))
        each.append((theirs.exp() * (theirs - ours)).sum(dim=1)[targets])
    print(torch.cat(each).mean())
    assert torch.cat(each).mean().item() == pytest.approx(last["eval_kl"], rel=0.05)
