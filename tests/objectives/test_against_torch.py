"""Each objective's losses, weights and exports beside an independent version in plain torch."""

import functools

import peft
import pytest
import torch
import transformers

import ductile
from tests.objectives import reference
from tests.objectives.jobs import CASES, STEP_ROWS, Job
from tests.support import tiny
from tests.support.toy import assert_close


def plain_loss(case, frozen):
    return functools.partial(getattr(reference, case.name), frozen=tiny.load_model(frozen), **case.keys)


@pytest.mark.parametrize("name", CASES)
def test_losses_weights_and_the_export_equal_plain_torchs(ranks, tmp_path, student, teacher, name):
    case = CASES[name]
    job = Job(ranks, tmp_path, student, case, teacher)
    job.train("run", 1, "batch.micro_rows=2")
    model = reference.classifier(student, case.outputs) if case.outputs else tiny.load_model(student)
    loss_of = plain_loss(case, teacher if case.name == "distill" else student)
    before = reference.mean_loss(loss_of, model, job.held_out).item()
    losses = reference.train(loss_of, model, job.rows, STEP_ROWS)

    lines = job.metrics("run")
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=2e-5)
    assert lines[0]["initial"]["eval_loss"] == pytest.approx(before, rel=2e-5)
    assert_close(job.tensors("run", "weights/"), dict(model.named_parameters()), 2e-5)

    auto = transformers.AutoModelForSequenceClassification if case.outputs else transformers.AutoModelForCausalLM
    exported = auto.from_pretrained(ductile.export(tmp_path / "run", tmp_path / "export"))
    assert lines[-1]["eval_loss"] == pytest.approx(
        reference.mean_loss(loss_of, exported, job.held_out).item(), rel=2e-5
    )
    if case.name == "classify":
        assert [*exported.config.id2label.values()] == case.keys.get("labels", reference.CLASSES)
        assert exported.config.problem_type.startswith("multi" if name == "multi-label" else "single")


@pytest.mark.parametrize("name", ["dpo", "reward", "classify"])
def test_lora_on_a_mixture_loads_in_peft_and_merges(ranks, tmp_path, mixture, name):
    """DPO's reference here is the model with its adapters off, and plain torch's is the base itself."""
    case = CASES[name]
    job = Job(ranks, tmp_path, mixture, case)
    job.train("run", 2, "lora={rank: 3, targets: all}", "layout.expert=2", "optimizer.lr=0.1")
    first, *_, last = job.metrics("run")
    assert abs(last["eval_loss"] - first["initial"]["eval_loss"]) > 1e-3

    adapter, merged = (
        ductile.export(tmp_path / "run", tmp_path / to, merge=to == "merged") for to in ("peft", "merged")
    )
    base = reference.classifier(mixture, case.outputs) if case.outputs else tiny.load_model(mixture)
    auto = transformers.AutoModelForSequenceClassification if case.outputs else transformers.AutoModelForCausalLM
    for model in (
        peft.PeftModel.from_pretrained(base, adapter),
        auto.from_pretrained(merged, experts_implementation="eager"),
    ):
        with torch.no_grad():
            loss = reference.mean_loss(plain_loss(case, mixture), model.eval(), job.held_out)
        assert last["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_dpo_from_an_adapter_has_that_adapter_in_its_reference(ranks, tmp_path, student):
    job = Job(ranks, tmp_path, student, CASES["dpo"])
    job.train("first", 1, "lora={rank: 3}", "optimizer.lr=0.1")
    adapter = ductile.export(tmp_path / "first", tmp_path / "adapter")
    job.train("second", 1, f"lora={{adapter: {adapter}}}", "steps=1")
    assert abs(job.metrics("first")[-1]["eval_reward_margin"]) > 1e-3
    assert job.metrics("second")[0]["initial"]["eval_reward_margin"] == pytest.approx(0, abs=1e-6)


def test_the_metrics_are_those_of_the_exported_model(ranks, tmp_path, student):
    job = Job(ranks, tmp_path, student, CASES["reward"])
    job.train("run", 1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        ductile.export(tmp_path / "run", tmp_path / "export")
    )
    weights = torch.tensor([row.get("weight", 1.0) for row in job.held_out])
    chosen, rejected = (
        torch.cat([reference.logits_of(model, row["prompt_ids"] + row[side]) for row in job.held_out]).detach()
        for side in ("chosen_ids", "rejected_ids")
    )
    expected = {"reward_accuracy": chosen > rejected, "reward_margin": chosen - rejected, "chosen_reward": chosen}
    first, *_, last = job.metrics("run")
    assert first["reward_accuracy"] == pytest.approx(0.5)
    for name, values in expected.items():
        assert last[f"eval_{name}"] == pytest.approx(((values * weights).sum() / weights.sum()).item(), rel=1e-4)
