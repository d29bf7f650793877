"""Models whose embedding, head and loss are split over the vocabulary, against the stock model."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import ductile
from ductile.internals import TorchDispatchMode
from ductile.run.resume import from_checkpoint, review_rounding
from tests.models.architectures import ROWS, gradients
from tests.models.tokens.bases import CHATML, CHATS, TOKENS, save_base
from tests.support import packed, tiny
from tests.support.runs import HEADS, Runs, assert_same_run, slow_except, train_here
from tests.support.sharded import whole
from tests.support.toy import assert_close, assert_same_bits

IDS = torch.tensor([[5, 0, 100, 50, 51, 7, 100]])
UNTIED = {"tie_word_embeddings": False}
MODELS = {
    "gemma2": {"final_logit_softcapping": 2.0},  # tied, with a scaled embedding
    "phi": UNTIED | {"head_dim": None},  # with a bias
    "cohere": {"logit_scale": 0.3, "head_dim": None},
    "llama": UNTIED | {"vocab_size": 50257, "num_hidden_layers": 1},
}


def saved(folder, kind, **settings):
    tiny.save_model(folder, kind, **HEADS | {"hidden_size": 32} | settings)
    if kind == "phi":
        packed.edit_weights(folder, lambda tensors: tensors["lm_head.bias"].normal_())
    return folder


def sharded(group, folder, degree=None, **options):
    opened = ductile.open_model(str(folder), **options)
    return ductile.shard(opened.module, group, weights=opened.weights, tensor_degree=degree or group.world)


def fused_and_called(group, folder):
    model = sharded(group, folder)
    fused, window = gradients(model, ROWS[:1], ROWS[1:]), ductile.Window(model)
    output = model(input_ids=IDS, labels=IDS, output_hidden_states=True)
    window.backward(output.loss, count=1)
    activations = dict(enumerate([output.logits, *output.hidden_states]))
    return (
        fused,
        (output.loss.item(), whole(model, window.finish().pieces)),
        {k: v.detach() for k, v in activations.items()},
    )


@pytest.mark.parametrize(
    ("kind", "degree"), slow_except([("gemma2", 2), ("phi", 4)], [(kind, d) for kind in MODELS for d in (2, 4)])
)
def test_the_fused_loss_and_the_models_own_logits_and_loss_are_the_stock_models(ranks, tmp_path, kind, degree):
    stock = tiny.load_model(saved(tmp_path, kind, **MODELS[kind]))
    (fused, called, activations), *others = ranks.run(degree, fused_and_called, tmp_path)
    for (loss, actual), rows in [(fused, ROWS), (called, [{"input_ids": IDS[0].tolist()}])]:
        expected_loss, expected = tiny.gradients(stock, rows)
        assert loss == pytest.approx(expected_loss, rel=1e-6)
        assert_close(actual, expected, 2e-5)
    torch.testing.assert_close(activations[0], stock(IDS).logits)
    for other in others:
        assert_same_bits(other[2], activations)


def reading_the_table(module, call):
    """A loss from the embedding's weight itself, as some models' code computes one."""
    with call:
        table = module.get_input_embeddings().weight
        assert (table.shape, len(table), table.dtype, table.device.type) == ((101, 32), 101, torch.float32, "cpu")
        hidden = F.embedding(IDS[0], table) + table[100, :] + table.index_select(0, IDS[0].flip(0))
        return F.cross_entropy(hidden @ table.T / table.norm(), IDS[0])


def with_the_table_read(group, folder):
    model = sharded(group, folder)
    window = ductile.Window(model)
    window.backward(reading_the_table(model.module, model.forward_pass()), count=1)
    with pytest.raises(ductile.InputError, match="is sharded"):
        model.module.lm_head.weight.sum()
    return whole(model, window.finish().pieces)


def test_code_that_reads_a_split_table_sees_all_of_it(ranks, tmp_path):
    stock = tiny.load_model(saved(tmp_path, "llama"))
    reading_the_table(stock, torch.enable_grad()).backward()
    expected = {"model.embed_tokens.weight": stock.lm_head.weight.grad}
    assert_close(ranks.run(2, with_the_table_read, tmp_path)[1], expected, 1e-5)


def with_the_heads_input_used(group, folder):
    model = sharded(group, folder)
    window, batch = ductile.Window(model), ductile.Microbatch(IDS, IDS, torch.ones(IDS.shape), IDS >= 0, 6, 6.0)
    with ductile.LanguageModel(model).targets(batch) as targets:
        logits = torch.cat([targets.logits.rows(slice(2)), targets.logits.rows(slice(2, None))])
        loss = F.cross_entropy(logits, targets.labels) + targets.logits.hidden.sin().mean()
    window.backward(loss, count=1)
    return whole(model, window.finish().pieces)


def test_a_loss_may_use_both_the_logits_and_the_input_of_a_split_head(ranks, tmp_path):
    stock = tiny.load_model(saved(tmp_path, "llama"))
    hidden = stock.model(IDS).last_hidden_state[0, :-1]
    (F.cross_entropy(stock.lm_head(hidden), IDS[0, 1:]) + hidden.sin().mean()).backward()
    expected = {name: parameter.grad for name, parameter in stock.named_parameters()}
    assert_close(ranks.run(2, with_the_heads_input_used, tmp_path)[1], expected, 2e-5)


class Flops(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.total += 2 * args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


def costs(group, folder, degree):
    model = sharded(group, folder, degree)
    with Flops() as flops:
        gradients(model, ROWS[:1])
    return flops.total, sum(bucket.gathered_bytes for bucket in model.state.units[0].buckets)


def test_a_ranks_head_flops_and_gathered_table_bytes_fall_by_the_degree(ranks, tmp_path):
    """The difference between two vocabularies is the cost of the tables alone."""
    small, large = (saved(tmp_path / str(size), "llama", vocab_size=size, **UNTIED) for size in (128, 1152))
    for degree in (1, 4):
        for more, less in zip(*(ranks.run(degree, costs, folder, degree) for folder in (large, small)), strict=True):
            targets, table = len(ROWS[0]["input_ids"]) - 1, 1024 * 32
            assert (more[0] - less[0], more[1] - less[1]) == (3 * 2 * targets * table / degree, 2 * 4 * table / degree)


def with_adapters_on_and_off(group, folder):
    model = sharded(group, folder, lora=ductile.Lora(targets=["lm_head", "all"]))
    for name, piece in model.pieces.items():
        piece.add_(0.1 * ("lora_B" in name))
    with torch.no_grad():
        on = model(input_ids=IDS).logits
    with model.adapters_off():
        return on, model(input_ids=IDS).logits


def test_split_layers_are_their_base_while_the_adapters_are_off(ranks, tmp_path):
    expected = tiny.load_model(saved(tmp_path, "llama"))(IDS).logits
    on, off = ranks.run(2, with_adapters_on_and_off, tmp_path)[0]
    torch.testing.assert_close(off, expected)
    assert (on - expected).abs().max() > 0.1


VARIANTS = {  # With LoRA, the new tokens' rows are trained.
    "adapted head": (True, "lora={rank: 3, targets: [lm_head, q_proj]}"),
    "quantised head": (False, "lora={rank: 3, train: [embed_tokens]}", "quantize={lm_head: nf4}"),
    "frozen tables": (False, "lora={rank: 3}"),
    "fp16": (True, "precision=fp16"),
    "bf16": (True, "precision=bf16", "optimizer.name=muon"),
}


@pytest.mark.parametrize(("variant",), slow_except([("adapted head",)], zip(VARIANTS)))
def test_a_run_has_the_same_bytes_on_any_ranks_and_is_one_ranks_to_rounding(ranks, tmp_path, variant):
    tied, *settings = VARIANTS[variant]
    runs = Runs(ranks, tmp_path, save_base(tmp_path / "base", tied=tied, hidden_size=36, **HEADS), CHATS * 2)
    settings += [TOKENS, CHATML, "steps=2", "batch.step_rows=3", "optimizer.eps=1e-3"]
    runs.train("unbroken", 2, *settings, "layout.tensor=2")
    assert "inside step 2" in runs.train("moved", 4, *settings, "layout.tensor=2", "recompute=true", stop=5)
    runs.train("moved", 2, *settings, "layout.tensor=2")
    assert_same_run(runs, "moved")
    runs.train("alone", 1, *settings)
    tolerance = 0.05 if "16" in variant else 2e-4
    assert_close(runs.tensors("moved", "optimizer/exp_avg/"), runs.tensors("alone", "optimizer/exp_avg/"), tolerance)
    for ours, theirs in zip(runs.metrics("moved"), runs.metrics("alone"), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=tolerance / 10)

    about = from_checkpoint(ductile.Checkpoint(tmp_path / "moved"))[1]
    assert review_rounding(about, about) == []
    (line,) = review_rounding(replace(about, environment={}), about)
    assert "the tensor split was transformers' plan and is now" in line


def test_a_resume_says_so_if_the_layers_are_split_in_another_way(ranks, tmp_path):
    runs = Runs(ranks, tmp_path, tiny.save_model(tmp_path / "model", "qwen3", **HEADS))
    runs.train("run", 2, "layout.tensor=2", stop=1)
    assert "rounding" not in runs.train("run", 2, "layout.tensor=2", stop=1)
    said = ranks.run(2, without_pairs, runs.recipe)[0]
    assert re.search(r"the tensor split was .* rowwise and the vocabulary and is now \d+ colwise_gather_output", said)


def without_pairs(group, recipe):
    with mock.patch("ductile.parallel.tensor.pairs.Twin", side_effect=RuntimeError):
        return train_here(group, recipe, ["layout.tensor=2"], microbatches=1)
