"""`layout.context` in whole runs: rounding beside one rank, and the same bytes on any other layout."""

import pytest
import torch
import torch.nn.functional as F

import ductile
from ductile import InputError
from tests.objectives.jobs import CASES, Job
from tests.support import tiny
from tests.support.runs import HEADS, Runs, assert_same_run, slow_except
from tests.support.toy import assert_close

TWO = "layout.context=2"
SMOOTH = "optimizer.eps=1e-3"  # or AdamW would turn a gradient that is all rounding into a whole step


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("dense"), "qwen3", **HEADS | {"num_key_value_heads": 2})


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny.save_mixture(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **HEADS, mlp_only_layers=[0])


def assert_close_runs(runs, name, other):
    for ours, theirs in zip(runs.metrics(name), runs.metrics(other), strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            exact = key == "expert_load" or value is None
            assert ours[key] == (value if exact else pytest.approx(value, rel=1e-4, abs=1e-6)), key
    assert_close(runs.tensors(name, "weights/"), runs.tensors(other, "weights/"), 1e-4)


VARIANTS = {
    "packed bf16": ("precision=bf16", "data.pack=true", "data.max_length=24", "config.attention_dropout=0.1"),
    "muon fp16": ("precision=fp16", "optimizer.name=muon", "batch.micro_rows=2", "batch.step_rows=10"),
    "lora": ("precision=bf16", "lora={rank: 3, targets: all, dropout: 0.1}", "quantize=nf4"),
}


@pytest.mark.parametrize(("variant",), slow_except([("packed bf16",)], zip(VARIANTS)))
def test_at_a_fixed_degree_the_bytes_do_not_depend_on_ranks_owners_replicas_or_stops(ranks, tmp_path, mixture, variant):
    runs, held_out = Runs(ranks, tmp_path, mixture), tiny.write_rows(tmp_path / "eval.jsonl", tiny.random_rows(3, 1))
    keys = TWO, "steps=2", "batch.step_rows=5", "sums=fixed", "moe.balance_loss=0.1", f"data.eval={held_out}"
    keys += VARIANTS[variant]
    runs.train("unbroken", 2, *keys, "recompute=false")
    runs.train("moved", 4, *keys, "layout.expert=4", "layout.owners=[0, 1, 1, 4, 5]", "recompute=true", stop=3)
    said = runs.train("moved", 4, *keys, "layout.replicas=2", "layout.expert=2", "recompute=selective")
    assert "inside step 1" in said and "rounding" not in said
    assert_same_run(runs, "moved")


@pytest.mark.slow
def test_floating_sums_keep_the_bytes_too(ranks, tmp_path, mixture):
    runs, keys = Runs(ranks, tmp_path, mixture), (TWO, "steps=2", "batch.step_rows=5", "sums=float")
    runs.train("unbroken", 2, *keys)
    runs.train("moved", 4, *keys, "layout.expert=2", "keep_gathered=false", stop=7)
    runs.train("moved", 2, *keys, "layout.expert=all")
    assert_same_run(runs, "moved")


def test_a_resume_may_change_the_degree_inside_a_window_and_says_so(ranks, tmp_path, mixture):
    runs = Runs(ranks, tmp_path, mixture)
    keys = "steps=2", "batch={step_rows: 8, micro_rows: 2}", "moe.balance_loss=0.1", "sums=fixed", SMOOTH
    runs.train("alone", 1, *keys)
    runs.train("moved", 3, *keys, "layout={context: 3, expert: 3}", stop=2)
    said = runs.train("moved", 4, *keys, "layout={context: 2, tensor: 2, expert: 2}", stop=4)
    assert "only to rounding: layout.tensor was 1 and is now 2; layout.context was 3 and is now 2." in said
    assert ductile.Checkpoint(tmp_path / "moved").manifest.window.fixed.shares == 4
    runs.train("moved", 1, *keys)
    assert_close_runs(runs, "moved", "alone")


@pytest.mark.parametrize(
    ("name", "more"),
    slow_except(
        [("reward", ()), ("distill", ())],
        [*((name, ()) for name in ("dpo", "reward", "classify", "regress", "distill")), ("dpo", ("lora={rank: 3}",))],
    ),
)
def test_an_objective_trains_and_evaluates_as_on_one_rank(ranks, tmp_path, dense, mixture, name, more):
    job, keys = Job(ranks, tmp_path, dense, CASES[name], mixture), ("steps=2", "batch.micro_rows=2", *more)
    job.train("alone", 1, *keys)
    layouts = {"dpo": (4, TWO), "classify": (4, TWO), "distill": (4, TWO, "layout.tensor=2")}
    job.train("sliced", *layouts.get(name, (3, "layout.context=3")), *keys)
    assert_close_runs(job, "sliced", "alone")


class OwnObjective(ductile.Objective):
    """It is no sum over tokens, it draws random numbers, and it uses the head's weight directly."""

    frozen = ductile.Frozen()

    def loss(self, batch, model):
        teacher = model.frozen.detached_targets(batch).logits.rows(slice(None))
        with model.targets(batch) as targets:
            logits = targets.logits.rows(slice(None))
            each = F.cross_entropy(logits, targets.labels, reduction="none") * targets.weights
            by_place = (each * targets.places).cumsum(dim=0).log1p().sum()
            drift = (logits - teacher).square().mean()
            loss = by_place + drift + 1e-3 * targets.logits.weight.square().sum()
        # The window refuses ranks of one microbatch whose metrics differ. One with no weight is not logged.
        return ductile.Loss(loss, batch.weight, {"drift": drift, "drawn": (torch.rand(()), 0)})


def with_own_objective(group, path, overrides):
    ductile.train(path, OwnObjective(), overrides=overrides)


def test_an_own_objective_gets_all_the_targets_and_counts_once(ranks, tmp_path, dense):
    runs, keys = Runs(ranks, tmp_path, dense), ["steps=2", "batch.micro_rows=3", SMOOTH]
    for name, degree in ("alone", 1), ("sliced", 3):
        overrides = [*keys, f"output={tmp_path / name}", f"layout.context={degree}"]
        ranks.run(degree, with_own_objective, runs.recipe, overrides)
    assert_close_runs(runs, "sliced", "alone")


def dropped_and_generated(group, folder):
    opened = ductile.open_model(str(folder))
    model = ductile.shard(opened.module, group, weights=opened.weights, context_degree=group.world)
    answers = ductile.generate(model, [[5, 6, 7], [8], [9, 10]], ductile.Sampling(4, temperature=1.0))
    masks, ids = [], torch.full((1, 12), 5)
    model.module.gpt_neox.emb_dropout.register_forward_hook(lambda _, args, out: masks.append((out == 0).tolist()))
    torch.manual_seed(0)
    with torch.no_grad():
        ductile.CausalLoss(model)(ids, ids)
    return answers, masks, torch.rand(()).item()


def test_slices_have_their_own_dropout_and_answers_do_not_depend_on_the_degree(ranks, tmp_path):
    folder = tiny.save_model(tmp_path, "gpt_neox", head_dim=None, hidden_size=32, hidden_dropout=0.1)
    (alone,), (first, second) = (ranks.run(world, dropped_and_generated, folder) for world in (1, 2))
    assert first[0] == second[0] == alone[0]
    assert first[1] != second[1] and first[2] == second[2]


def test_a_degree_that_cannot_work_is_refused_before_any_weight_is_read(ranks, tmp_path, dense):
    hybrid = tiny.save_model(
        tmp_path / "hybrid", "lfm2", layer_types=["full_attention", "conv"], head_dim=None, hidden_size=40
    )
    (hybrid / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"layout.context\) must be 1 for this lfm2 model"):
        Runs(ranks, tmp_path, hybrid).train("run", 2, TWO)
    with pytest.raises(InputError, match=r"layout.context\) must be 1 for this lfm2 model"):
        Runs(ranks, tmp_path, dense).train("run", 2, TWO, f"objective={{name: distill, teacher: {hybrid}}}")
    with pytest.raises(InputError, match=r"layout.context x .* is 2, which does not divide 3 ranks"):
        Runs(ranks, tmp_path, dense).train("run", 3, TWO)
    assert not (tmp_path / "run").exists()
