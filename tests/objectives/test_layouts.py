"""Every objective ends on the same bytes on one rank, and on two and then three with a stop inside a window."""

import pytest

from tests.objectives.jobs import CASES, Job
from tests.support import tiny
from tests.support.runs import HEADS, assert_same_run

LORA = "lora={rank: 3, dropout: 0.1, targets: all}"
VARIANTS = {
    "plain": (),
    "bf16": ("precision=bf16", "batch.micro_rows=2"),
    "fp16": ("precision=fp16",),
    "lora": (LORA,),
    "nf4": (LORA, "quantize=nf4", "precision=bf16"),
    "mixture": ("moe.balance_loss=0.01", "optimizer.name=muon"),
    "mixture-lora": (LORA, "precision=bf16"),
}
QUICK = {
    *(("dpo", variant) for variant in ("plain", "nf4", "mixture", "mixture-lora")),
    *(("reward", "mixture"), ("classify", "nf4"), ("regress", "bf16"), ("distill", "bf16"), ("reverse", "mixture")),
}


def marked(name, variant, quick):
    return pytest.param(name, variant, marks=() if (name, variant) in quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        marked(name, variant, QUICK)
        for name in CASES
        for variant in VARIANTS
        if name in ("dpo", "reward", "classify", "regress", "distill") or variant == "plain" or (name, variant) in QUICK
    ],
)
def test_the_bytes_do_not_depend_on_the_layout(ranks, tmp_path, llama, mixture, teacher, name, variant):
    routed = variant.startswith("mixture")
    job = Job(ranks, tmp_path, mixture if routed else llama, CASES[name], mixture if name == "reverse" else teacher)
    keys = [
        *VARIANTS[variant],
        *(["objective.quantize=nf4"] if name == "distill" and variant in ("nf4", "bf16") else []),
    ]
    job.train("unbroken", 1, *keys)
    assert "inside step 2" in job.train(
        "moved", 2, *keys, *(["layout.expert=2"] * routed), stop=4 if variant == "bf16" else 8
    )
    job.train(
        "moved",
        3,
        *keys,
        "recompute=true",
        "keep_gathered=false",
        *(["layout={expert: 3, owners: [0, 1, 1, 5]}"] * routed),
    )
    assert_same_run(job, "moved")


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        marked(name, layout, {("dpo", "replicas"), ("distill", "tensor")})
        for name in ("dpo", "reward", "classify", "regress", "distill")
        for layout in ("replicas", "tensor")
    ],
)
def test_the_bytes_are_the_same_on_any_replica_count_and_at_a_fixed_tensor_degree(ranks, tmp_path, name, layout):
    model, teacher = (tiny.save_model(tmp_path / kind, kind, hidden_size=36, **HEADS) for kind in ("llama", "qwen3"))
    job = Job(ranks, tmp_path, model, CASES[name], teacher)
    job.train("unbroken", 2, f"layout.{layout}=2")
    job.train("moved", 4, f"layout.{layout}=2", stop=8)
    job.train("moved", 2, f"layout.{layout}={1 if layout == 'replicas' else 2}")
    assert_same_run(job, "moved")
    job.train("alone", 1)
    assert job.metrics("moved")[-1]["eval_loss"] == pytest.approx(job.metrics("alone")[-1]["eval_loss"], rel=1e-4)
