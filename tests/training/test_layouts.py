"""Replicas and tensor parallelism, crossed with sharding and expert owners."""

import itertools
import math
from datetime import timedelta

import pytest
import torch

import ductile
from ductile import InputError, Stage
from ductile.recipe.parser import read_layout
from ductile.run.resharding import layout_for_reshard
from tests.checkpoint.scenario import files_of
from tests.models.reference import files_in
from tests.support import packed, tiny, toy
from tests.support.ranks import cut_connections
from tests.support.runs import HEADS, Runs, assert_same_run, slow_except, train_here
from tests.support.sharded import whole
from tests.support.toy import assert_close, assert_same_bits

ROWS = [*tiny.random_rows(10), {"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}]
ONE_WINDOW = "batch.step_rows=12", "data.shuffle=false", "sums=float"


def layout(replicas=1, tensor=1, expert=1):
    return f"layout={{replicas: {replicas}, tensor: {tensor}, expert: {expert}}}"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A dense layer and one of experts, with biases, and norms inside the attention."""
    settings = HEADS | {"mlp_only_layers": [0], "attention_bias": True}
    return tiny.save_mixture(tmp_path_factory.mktemp("qwen"), "qwen3_moe", **settings)


def assert_window_equals_one_process(runs, name, model, microbatches=11):
    checkpoint, sums = ductile.Checkpoint(runs.folder / name), {}
    for key in (key for key in checkpoint.stored if key.startswith("window")):
        sums[key.partition("/")[2]] = sums.get(key.partition("/")[2], 0) + checkpoint.tensor(key)
    totals = checkpoint.manifest.window.totals
    loss, expected = tiny.gradients(tiny.load_model(model), ROWS[:microbatches])
    assert (totals.microbatches, totals.mean_loss) == (microbatches, pytest.approx(loss, rel=1e-6))
    assert_close({name: total / totals.weight for name, total in sums.items()}, expected, 1e-5)


MIXES = [(r, t, e) for r in (1, 2, 4) for t in (1, 2, 4) for e in (1, 2, 4) if r * t * e <= 4]
QUICK_MOVES = [((1, 1, 4), (1, 4, 1)), ((1, 2, 2), (2, 1, 2)), ((2, 2, 1), (1, 1, 2))]


@pytest.mark.parametrize(
    ("mix", "then"), slow_except(QUICK_MOVES, zip(MIXES, MIXES[3:] + MIXES[:3], strict=True)), ids=str
)
def test_each_mix_on_4_ranks_equals_one_process_also_across_a_move_to_another(ranks, tmp_path, qwen, mix, then):
    runs = Runs(ranks, tmp_path, qwen, ROWS)
    runs.train("run", 4, *ONE_WINDOW, layout(*mix), stop=5)
    said = runs.train("run", 4, *ONE_WINDOW, layout(*then), "recompute=true", stop=6)
    assert ("only to rounding" in said) == (mix[:2] != then[:2])
    assert ("replicas are added up, in order" in said) == (mix[0] not in (1, then[0]))
    assert_window_equals_one_process(runs, "run", qwen)
    runs.train("run", 4, *ONE_WINDOW, layout(*then), stop=1)
    loss, gradients = tiny.gradients(tiny.load_model(qwen), ROWS)
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    (line,) = runs.metrics("run")
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss, norm), rel=1e-5)
    assert sum(line["expert_load"]["1"]) == 2 * sum(len(row["input_ids"]) for row in ROWS)
    moments = {name: 0.1 * gradient / max(norm, 1) for name, gradient in gradients.items()}
    assert_close(runs.tensors("run", "optimizer/exp_avg/"), moments, 2e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("phi3", {"head_dim": None, "hidden_size": 40}),
        ("olmoe", {"head_dim": None, "hidden_size": 40}),
        ("deepseek_v3", {"head_dim": None}),
        ("llama", {"hidden_size": 36, "mlp_bias": True, "num_key_value_heads": 2}),
    ],
)
def test_fused_latent_and_grouped_attention_equal_one_process(ranks, tmp_path, kind, settings):
    model = (tiny.save_mixture if kind in tiny.MIXTURES else tiny.save_model)(
        tmp_path / "model", kind, **HEADS | settings
    )
    runs = Runs(ranks, tmp_path, model, ROWS)
    runs.train("run", 4, *ONE_WINDOW, layout(tensor=2), "exact=false" if kind == "llama" else "exact=true", stop=3)
    assert_window_equals_one_process(runs, "run", model, 3)


KINDS = {
    "muon": ("precision=fp32", "optimizer.name=muon", "moe.balance_loss=0.1"),
    "bf16": ("precision=bf16",),
    "lora": ("precision=fp32", "lora={rank: 3, targets: all, dropout: 0.1}", "quantize={q_proj: nf4, down_proj: nf4}"),
}


@pytest.mark.parametrize(
    ("degrees", "kind"),
    slow_except([((2, 1), "bf16"), ((1, 2), "lora")], itertools.product([(2, 1), (1, 2)], KINDS)),
    ids=str,
)
def test_at_a_fixed_tensor_degree_and_replica_count_the_bits_stay(ranks, tmp_path, qwen, degrees, kind):
    runs, (replicas, tensor) = Runs(ranks, tmp_path, qwen), degrees
    settings = (
        *KINDS[kind],
        "sums=float",
        "steps=2",
        "batch.step_rows=4",
        f"data.eval={tiny.write_rows(tmp_path / 'eval.jsonl', ROWS[:3])}",
    )
    runs.train("unbroken", 2, *settings, layout(replicas, tensor))
    runs.train("moved", 4, *settings, layout(replicas, tensor, 2), "recompute=true", "prefetch=false", stop=3)
    resharded = ductile.reshard(tmp_path / "moved", tmp_path / "resharded", 12)
    assert ductile.diff(resharded, tmp_path / "moved") == []
    runs.train("moved", 4, *settings, layout(replicas, tensor), "keep_gathered=false", stop=4)
    assert "rounding" not in runs.train("moved", 2, *settings, layout(replicas, tensor))
    assert_same_run(runs, "moved")


@pytest.mark.parametrize(
    "settings", [("optimizer.name=muon",), ("lora={rank: 3, targets: all}", "quantize={mlp: nf4}")]
)
def test_muon_and_lora_steps_equal_those_of_one_rank_to_rounding(ranks, tmp_path, qwen, settings):
    runs = Runs(ranks, tmp_path, qwen)
    settings = (
        *settings,
        "steps=2",
        "optimizer.eps=1e-3",
        f"data.eval={tiny.write_rows(tmp_path / 'eval.jsonl', ROWS[:3])}",
    )
    runs.train("alone", 1, *settings)
    runs.train("split", 4, *settings, layout(2, 2))
    assert_close(runs.tensors("split"), runs.tensors("alone"), 2e-4)
    assert runs.metrics("split")[-1]["eval_loss"] == pytest.approx(runs.metrics("alone")[-1]["eval_loss"], rel=1e-5)


def test_tensor_ranks_count_their_tokens_once_and_counting_values_survive_any_degree(ranks, tmp_path):
    model = tiny.save_model(
        tmp_path / "model", "phi3", **HEADS | {"head_dim": None, "hidden_size": 40, "tie_word_embeddings": False}
    )

    def count(tensors):
        tensors["lm_head.weight"].zero_()
        for tensor in (t for key, t in tensors.items() if "qkv" in key or "gate_up" in key):
            tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) / 2**14)

    packed.edit_weights(model, count)
    runs = Runs(ranks, tmp_path, model, [{"input_ids": [3, 4, 5, 6]}] * 6)
    runs.train("run", 4, layout(tensor=4), stop=0)
    assert_same_bits(files_in(ductile.export(tmp_path / "run", tmp_path / "exported")), files_in(model))
    runs.train("run", 2, layout(tensor=2), stop=8)
    assert (runs.metrics("run")[0]["tokens"], runs.metrics("run")[0]["loss"]) == (18, pytest.approx(math.log(101)))
    runs.train("moved", 4, layout(tensor=4), f"checkpoint.resume_from={tmp_path / 'run'}", stop=0)
    assert ductile.diff(tmp_path / "run", tmp_path / "moved") == []


def test_a_degree_that_the_model_cannot_take_is_refused_with_those_that_it_can(ranks, tmp_path):
    grouped = tiny.save_model(tmp_path / "grouped", "llama", **HEADS | {"hidden_size": 36, "num_key_value_heads": 2})
    with pytest.raises(InputError, match=r"is 3, and must divide the model's attention heads: 1, 2, 4$"):
        Runs(ranks, tmp_path, grouped).train("run", 3, layout(tensor=3))
    assert not (tmp_path / "run").exists()


def test_replicas_write_each_weight_once_and_reshard_folds_their_sums_as_a_resume_does(ranks, tmp_path, qwen):
    runs = Runs(ranks, tmp_path, qwen)
    runs.train("single", 1, stop=6)
    runs.train("run", 4, layout(2, 1, 2), "sums=float", stop=6)
    one, sizes = ([seal.size for seal in ductile.Checkpoint(tmp_path / n).manifest.shards] for n in ("single", "run"))
    assert sum(sizes) < 1.15 * sum(one) and max(sizes) < 1.3 * min(sizes)

    runs.train("run", 4, layout(2, 1, 2), stop=3)
    runs.train("resumed", 3, layout(3), f"checkpoint.resume_from={tmp_path / 'run'}", stop=0)
    ownership, replicas = layout_for_reshard(read_layout([layout(3)]), 3, tmp_path / "run")
    resharded = files_of(
        ductile.reshard(tmp_path / "run", tmp_path / "resharded", 3, ownership=ownership, replicas=replicas)
    )
    native = files_of(ductile.History(tmp_path / "resumed").newest())
    assert {name for name, data in resharded.items() if native[name] != data} == {"manifest.json"}
    assert "only to rounding" in runs.train(
        "back", 2, layout(2), f"checkpoint.resume_from={tmp_path / 'resharded'}", stop=0
    )
    before, after, name = runs.tensors("run"), runs.tensors("resumed"), "model.norm.weight"
    assert torch.equal(after[f"window/{name}"], before[f"window/{name}"] + before[f"window-1/{name}"])
    assert before[f"window-1/{name}"].any() and not after[f"window-2/{name}"].any()


def with_a_failing_link(group, recipe, overrides, failures, timeout=None):
    """Rank 1 drops out of the experts' stage. It hangs up on its partner, or leaves it to sit out `timeout`."""
    reduce, passes, left = Stage.reduce, [], [failures]

    def failing(stage, gradients, share, schema):
        passes.append("experts" in schema[0][0])
        if passes[-1] and group.rank == 1 and left[0]:
            left[0] -= 1
            if not timeout:
                cut_connections(stage.group)
            raise ConnectionError("the link is down")
        return reduce(stage, gradients, share, schema)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stage, "reduce", failing)
        if timeout:
            patch.setattr("ductile.parallel.replicas.reducer.TIMEOUT", timeout)
        patch.setattr("ductile.parallel.replicas.reducer.RETRIES", 1)
        return str(train_here(group, recipe, overrides)), passes


def test_a_failed_stage_is_retried_from_its_boundary_a_bounded_number_of_times(ranks, tmp_path, qwen):
    runs, settings = Runs(ranks, tmp_path, qwen), ("steps=2", "sums=float", layout(2, 1, 2))
    runs.train("unbroken", 4, *settings)
    _, passes = ranks.run(4, with_a_failing_link, runs.recipe, (*settings, f"output={tmp_path / 'retried'}"), 1)[0]
    assert passes == [False, True, True, False, True]
    assert_same_run(runs, "retried")
    results = ranks.run(4, with_a_failing_link, runs.recipe, (*settings, f"output={tmp_path / 'failed'}"), 9)
    assert all("could not be added in 2 attempts" in said and "the link is down" in said for said, _ in results)
    assert "Resuming inside step 1, after microbatch 6" in runs.train("failed", 4, *settings)
    assert_same_run(runs, "failed")


@pytest.mark.slow
def test_a_stage_whose_partner_is_silent_times_out_and_is_retried(ranks, tmp_path, qwen):
    recipe, settings = Runs(ranks, tmp_path, qwen).recipe, ("steps=2", "sums=float", layout(2, 1, 2))
    said, passes = ranks.run(4, with_a_failing_link, recipe, settings, 1, timedelta(seconds=5))[0]
    assert passes == [False, True, True, False, True] and "Finished 2 steps" in said


def disagreeing(group, recipe, override):
    return str(train_here(group, recipe, [override] * (group.rank == 2)))


@pytest.mark.parametrize(
    ("override", "message"),
    [("layout.replicas=2", "layout.replicas: 1 and 2"), ("optimizer.lr=0.5", "optimizer.lr: 0.01 and 0.5")],
)
def test_ranks_that_disagree_fail_together_and_name_the_difference(runs, override, message):
    assert runs.ranks.run(4, disagreeing, runs.recipe, override) == [f"ranks 0 and 2 disagree on {message}"] * 4
    assert not (runs.folder / "run").exists()


BATCHES = toy.microbatches([5, 9, 2, 7, 4])


def own_module(group, folder):
    plan = {"embed": "embedding_rowwise", "blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
    model = ductile.shard(toy.Toy(), group, replicas=2, tensor_degree=2, tensor_plan=plan)
    window = ductile.Window(model, sums="float")
    with pytest.raises(InputError, match="tensor ranks 0 and 1 share a microbatch"):
        window.backward(model(BATCHES[0][0]), count=group.rank)
    while waiting := BATCHES[window.totals.microbatches :]:
        if window.turn < len(waiting):
            window.backward(model(waiting[window.turn][0]), count=1)
        else:
            window.idle()
    window.load(window.record())
    ductile.save(folder, model, window=window)
    plain = ductile.shard(toy.Toy(), group)
    with pytest.raises(InputError, match="fold_replicas"):
        ductile.load(folder, plain, window=ductile.Window(plain))
    with pytest.raises(InputError, match="only replica"):
        ductile.Window(plain).load(window.record())
    window.add({"embed.weight": torch.ones_like(model.pieces["embed.weight"])}, count=1)
    return whole(model, window.finish_sums().pieces)


def test_a_users_own_module_and_plan(ranks, tmp_path):
    expected, _ = toy.gradient_sums(toy.Toy(), BATCHES)
    expected["embed.weight"] += 1
    results = ranks.run(4, own_module, tmp_path / "saved")
    assert_close(results[0], expected, 1e-5)
    assert_same_bits(results[3], results[0])


def with_an_incomplete_plan(group):
    module = toy.Toy()
    module.blocks[1].drop = torch.nn.PReLU()
    model = ductile.shard(module, group, tensor_degree=2, tensor_plan={"*.*.up": "colwise", "*.*.down": "rowwise"})
    window = ductile.Window(model)
    with pytest.raises(InputError) as caught:
        window.idle() if window.turn else window.backward(model(BATCHES[0][0]), count=1)
    return str(caught.value)


def test_a_plan_that_overlooks_a_parameter_on_slices_is_refused_on_all_ranks(ranks):
    assert all("different gradients for blocks.1.drop.weight" in said for said in ranks.run(4, with_an_incomplete_plan))
