import itertools

import pytest
import torch

import ductile
from ductile import InputError
from ductile.recipe.parser import read_layout
from ductile.run.resharding import layout_for_reshard
from tests.checkpoint.scenario import files_of
from tests.support import tiny
from tests.support.runs import Runs, assert_same_run, layout, slow_except
from tests.support.toy import assert_close, assert_same_bits

BALANCING = "moe={balance_loss: 0.1, bias_rate: 0.01}"


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny.save_mixture(tmp_path_factory.mktemp("deepseek"), "deepseek_v3", attention_dropout=0.1)


@pytest.fixture
def runs(ranks, tmp_path, deepseek):
    return Runs(ranks, tmp_path, deepseek)


KINDS = list(itertools.product(["fp32", "bf16"], ["adamw", "muon"], [False, True]))
OWNERS = {"uneven": (2, [0, 3, 5]), "one is empty": (3, [0, 1, 1, 5]), "of two ranks": (4, [0, 3, 5])}
PLAIN, FULL = ("fp32", "adamw", False), ("bf16", "muon", True)


@pytest.fixture
def settings(runs, kind):
    """The overrides of that kind of run. The run "unbroken" is trained with them."""
    precision, optimizer, balancing = kind
    settings = f"precision={precision}", f"optimizer.name={optimizer}", BALANCING if balancing else "moe={}"
    settings += "steps=2", "batch={step_rows: 10, micro_rows: 2}"
    runs.train_once("unbroken", 1, *settings)
    return settings


@pytest.mark.parametrize(
    ("kind", "owners"),
    slow_except([(FULL, "uneven"), (PLAIN, "one is empty"), (PLAIN, "of two ranks")], itertools.product(KINDS, OWNERS)),
    ids=str,
)
def test_any_owners_give_the_same_bits(runs, settings, owners):
    world, boundaries = OWNERS[owners]
    runs.train("owned", world, *settings, layout(len(boundaries) - 1, boundaries))
    assert_same_run(runs, "owned")


@pytest.mark.parametrize(("kind",), slow_except([(FULL,)], zip(KINDS)), ids=str)
def test_a_mid_window_change_of_owners_gives_the_same_bits(runs, settings):
    runs.train("moved", 4, *settings, layout(2, "{1: local, 2: [0, 5, 5]}"), "recompute=true", stop=3)
    runs.train("moved", 2, *settings, "keep_gathered=false", stop=4)
    runs.train("moved", 3, *settings, layout("all", "balanced"))
    assert_same_run(runs, "moved")


def test_offline_resharding_changes_owners_with_optimizer_state_and_pending_gradients(runs):
    settings = "optimizer.name=muon", BALANCING, "steps=2", "batch.step_rows=4"
    runs.train("unbroken", 1, *settings)
    runs.train("grid", 4, *settings, layout(2, [0, 3, 5]), stop=7)
    runs.train("three", 3, *settings, layout(3, [0, 1, 1, 5]), stop=7)
    source, result = runs.folder / "grid", runs.folder / "resharded"
    with pytest.raises(InputError, match="must divide the 3 shard ranks: 1, 3"):
        ductile.reshard(source, result, 3)
    ownership, _ = layout_for_reshard(read_layout(["layout.expert=all", "layout.owners=[0, 1, 1, 5]"]), 3, source)
    ductile.reshard(source, result, 3, ownership=ownership)
    native = files_of(ductile.History(runs.folder / "three").newest())
    assert {name for name, data in files_of(result).items() if native[name] != data} == {"manifest.json"}
    assert ductile.diff(source, result) == []
    runs.train("after", 2, *settings, layout(2), f"checkpoint.resume_from={result}")
    assert_same_bits(runs.tensors("after"), runs.tensors("unbroken"))


def rigged(tmp_path, kind, change, **settings):
    model = tiny.load_model(tiny.save_mixture(tmp_path / "plain", kind, **settings))
    with torch.no_grad():
        change(model)
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_balanced_owners_follow_the_saved_loads(ranks, tmp_path):
    def favour_the_first_two(model):
        model.model.layers[1].mlp.gate.e_score_correction_bias[:2] += 5

    runs = Runs(ranks, tmp_path, rigged(tmp_path, "deepseek_v3", favour_the_first_two))
    settings = layout(2, "balanced"), "batch.step_rows=2"
    assert "[0, 3, 5] in every layer" in runs.train("run", 2, *settings, stop=3)
    assert "[0, 1, 5] in layer 1" in runs.train("run", 2, *settings, stop=1)
    assert layout_for_reshard(read_layout(["layout.owners=balanced"]), 4, tmp_path / "run")[0].layers[1] == (0, 1, 5)


def test_router_counts_are_exact_in_bf16_across_recompute_padding_and_a_resume_and_move_the_bias_once(ranks, tmp_path):
    def route_by_token(model):
        """Token 3 + e goes to expert e. Padding, token 0, would go to expert 2."""
        layer = model.model.layers[0]
        layer.self_attn.o_proj.weight.zero_()
        model.model.embed_tokens.weight[3:6] = layer.mlp.gate.weight[:] = torch.eye(3, 38)
        model.model.embed_tokens.weight[0] = torch.eye(3, 38)[2]
        layer.mlp.gate.e_score_correction_bias.zero_()

    shape = {"n_routed_experts": 3, "num_experts_per_tok": 1, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    tokens = [3] * 257 + [4] * 256 + [5] * 255
    edges = [0, 100, 130, 400, 401, 600, 768]
    rows = [{"input_ids": tokens[a:b]} for a, b in itertools.pairwise(edges)]
    runs = Runs(ranks, tmp_path, rigged(tmp_path, "deepseek_v3", route_by_token, **shape), rows)
    settings = "precision=bf16", "recompute=true", "steps=1", "batch.micro_rows=2", "moe.bias_rate=0.25"
    runs.train("run", 2, *settings, layout(2), stop=1)
    assert runs.tensors("run", "buffers/").popitem()[1].tolist() == [0, 0, 0]
    runs.train("run", 3, *settings, layout(3))
    assert runs.metrics("run")[0]["expert_load"] == {"0": [257, 256, 255]}
    assert runs.tensors("run", "buffers/").popitem()[1].tolist() == [-0.25, 0, 0.25]


def test_the_balancing_loss_is_transformers_own_for_each_layer_and_is_logged_apart(ranks, tmp_path):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    folder, rows = tiny.save_mixture(tmp_path / "model", "mixtral"), tiny.random_rows(2)
    runs = Runs(ranks, tmp_path, folder, [*rows, {"input_ids": [4, 5], "weight": 0}])
    settings = "steps=1", "batch={step_rows: 3, micro_rows: 2}", "data.shuffle=false", "moe.balance_loss=3", layout(2)
    runs.train("run", 2, *settings, stop=1)
    weight = ductile.Checkpoint(tmp_path / "run").manifest.window.totals.weight
    pending = {name: total / weight for name, total in runs.tensors("run", "window/").items()}
    runs.train("run", 2, *settings)

    model = tiny.load_model(folder)
    logits = [model(torch.tensor([row["input_ids"]]), output_router_logits=True).router_logits for row in rows]
    term = sum(load_balancing_loss_func((torch.cat(layer),), 5, 2) for layer in zip(*logits, strict=True)) / 2
    loss = tiny.mean_loss(model, rows)
    (loss + 3 * term).backward()
    assert_close(pending, {name: parameter.grad for name, parameter in model.named_parameters()}, 1e-5)
    (line,) = runs.metrics("run")
    assert (line["loss"], line["balance_loss"]) == pytest.approx((loss.item(), term.item()), rel=1e-6)


def test_a_sigmoid_router_is_balanced_on_its_normalised_scores(ranks, tmp_path):
    folder, rows = tiny.save_mixture(tmp_path / "model", "deepseek_v3", num_hidden_layers=2), tiny.random_rows(1)
    runs = Runs(ranks, tmp_path, folder, rows)
    runs.train("run", 1, "steps=1", BALANCING)
    model, seen = tiny.load_model(folder), []
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, inputs, outputs: seen.extend(outputs))
    tiny.mean_loss(model, rows)
    logits, _, chosen = seen
    shares = (logits.sigmoid() / logits.sigmoid().sum(dim=1, keepdim=True)).mean(dim=0)
    expected = 5 * (chosen.flatten().bincount(minlength=5) / len(chosen) * shares).sum()
    assert runs.metrics("run")[0]["balance_loss"] == pytest.approx(expected.item(), rel=1e-6)


def test_a_selection_bias_is_fp32_even_where_transformers_narrows_it(tmp_path):
    folder = tiny.save_model(tmp_path, "minimax_m2", num_local_experts=5, num_experts_per_tok=2)
    buffers = ductile.open_model(str(folder), torch.bfloat16).module.named_buffers()
    assert {buffer.dtype for name, buffer in buffers if "bias" in name} == {torch.float32}


def test_frozen_parameters_keep_their_values_and_get_no_state(runs, deepseek):
    settings = "freeze=['*.1.mlp.experts.*', 'lm_head.*']", "optimizer.name=muon", layout(2)
    runs.train("run", 2, *settings, "steps=1")
    before, after = dict(tiny.load_model(deepseek).named_parameters()), runs.tensors("run", "weights/")
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    experts = {f"model.layers.1.mlp.experts.{name}_proj" for name in ("gate_up", "down")}
    assert unchanged == experts | {"model.embed_tokens.weight"}
    assert not unchanged & ductile.Checkpoint(runs.folder / "run").manifest.optimizer.clocks.keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([layout(2, [0, 4])], r"needs 3 boundaries .* such as \[0, 3, 5\]"),
        ([layout(2, "{0: local}")], "layer 0 has no experts. The layers that have are 1, 2"),
        ([layout(3)], "must divide the 2 shard ranks: 1, 2"),
    ],
)
def test_a_bad_layout_is_refused_before_the_weights_are_opened(ranks, tmp_path, deepseek, settings, message):
    (folder := tmp_path / "no weights").mkdir()
    (folder / "config.json").write_bytes((deepseek / "config.json").read_bytes())
    with pytest.raises(InputError, match=message):
        Runs(ranks, tmp_path, folder).train("run", 2, *settings)


def test_a_bias_rate_is_refused_for_routers_without_a_bias(ranks, tmp_path):
    with pytest.raises(InputError, match="no selection bias"):
        Runs(ranks, tmp_path, tiny.save_mixture(tmp_path / "model", "mixtral")).train("run", 1, "moe.bias_rate=0.1")
