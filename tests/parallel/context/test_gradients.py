"""Context ranks give the gradients that plain transformers gives one document at a time."""

import itertools
import logging
import random

import pytest
import torch
import torch.nn.functional as F

import ductile
from ductile import InputError
from tests.support import tiny, toy
from tests.support.runs import slow_except
from tests.support.sharded import whole
from tests.support.toy import assert_close, assert_same_bits

_WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_SHORT = {"rope_theta": 100.0, "factor": 4.0}
_LONG_ROPE = {"short_factor": [1.0] * 5, "long_factor": [3.0] * 5, "original_max_position_embeddings": 12}
MODELS = {
    # The ranks' query heads cut through the groups of the key-value heads.
    "llama": ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 36}),
    "qwen3_moe": ("qwen3_moe", {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 4}),
    "gemma3": ("gemma3_text", _WINDOWED),  # It has 2 heads, so one of 3 ranks has none.
    "soft caps": ("gemma2", _WINDOWED | {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 2.0}),
    "sinks": ("gpt_oss", _WINDOWED | {"num_attention_heads": 6, "num_key_value_heads": 3}),
    "latent": ("deepseek_v3", {"v_head_dim": 6}),
    "learned positions": ("opt", {"head_dim": None, "dropout": 0.0, "ffn_dim": 22}),
    "dynamic": ("llama", {"max_position_embeddings": 14, "rope_parameters": _SHORT | {"rope_type": "dynamic"}}),
    "longrope": ("llama", {"rope_parameters": _SHORT | _LONG_ROPE | {"rope_type": "longrope"}}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(name):
        if name not in folders:
            kind, settings = MODELS[name]
            save = tiny.save_mixture if kind in tiny.MIXTURES else tiny.save_model
            folders[name] = save(tmp_path_factory.mktemp(kind), kind, **settings)
        return folders[name]

    return folder_of


def document(length, ignored=0):
    ids = random.Random(length).choices(range(3, tiny.VOCABULARY), k=length)
    return {"input_ids": ids, "labels": [-100] * ignored + ids[ignored:]}


# Microbatches of rows of documents. One row is shorter than 3 slices, and in another only the last has targets.
PLAIN = [[[document(17)], [document(6)]], [[document(2)]], [[document(13, ignored=11)]]]
PACKED = [[[document(5), document(9), document(3)], [document(11), document(2)]], [[document(7, 3), document(6)]]]
LONG_AND_SHORT = [[[document(17)]], [[document(7)]], [[document(18)]]]


def tensors_of(rows):
    def padded(values, fill):
        joined = [torch.tensor([value for one in row for value in values(one)]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(joined, True, fill)

    ids, labels = padded(lambda one: one["input_ids"], 0), padded(lambda one: one["labels"], -100)
    positions = padded(lambda one: range(len(one["labels"])), 0)
    return ids, labels, positions, int(((labels != -100) & (positions > 0)).sum())


def sharded(group, folder, **options):
    opened = ductile.open_model(str(folder))
    return ductile.shard(opened.module, group, weights=opened.weights, **options)


def gradients(group, folder, microbatches, **options):
    model = sharded(group, folder, **options)
    window, loss = ductile.Window(model), ductile.CausalLoss(model)
    while waiting := microbatches[window.totals.microbatches :]:
        if window.turn < len(waiting):
            ids, labels, positions, count = tensors_of(rows := waiting[window.turn])
            window.backward(loss(ids, labels, positions=positions if len(rows[0]) > 1 else None), count=count)
        else:
            window.idle()
    mean = window.finish()
    return mean.totals.mean_loss, whole(model, mean.pieces)


def assert_like_plain_torch(result, folder, microbatches):
    documents = [one for rows in microbatches for row in rows for one in row]
    loss, expected = tiny.gradients(tiny.load_model(folder), documents)
    assert result[0] == pytest.approx(loss, rel=1e-6)
    assert_close(result[1], expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "degree", "packed"),
    slow_except(
        [("llama", 3, False), ("llama", 2, True), ("qwen3_moe", 2, True), ("gemma3", 3, True), ("sinks", 2, False)],
        itertools.product([*MODELS][:-2], (2, 3), (False, True)),
    ),
)
def test_slices_give_plain_torchs_gradients(ranks, saved, name, degree, packed):
    microbatches = PACKED if packed else PLAIN
    results = ranks.run(degree, gradients, saved(name), microbatches, context_degree=degree, recompute=packed)
    assert_like_plain_torch(results[0], saved(name), microbatches)


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_every_slice_has_the_rope_of_the_whole_rows_length(ranks, saved, name):
    results = ranks.run(3, gradients, saved(name), LONG_AND_SHORT, context_degree=3)
    assert_like_plain_torch(results[0], saved(name), LONG_AND_SHORT)


def test_idle_ranks_change_no_bit_and_tensor_ranks_only_rounding(ranks, saved):
    folder = saved("llama")
    two, four = (ranks.run(world, gradients, folder, PLAIN, context_degree=2)[0] for world in (2, 4))
    assert_same_bits(four[1], two[1])
    assert_like_plain_torch(ranks.run(4, gradients, folder, PLAIN, context_degree=2, tensor_degree=2)[0], folder, PLAIN)


def called_directly(group, folder):
    model, (ids, labels, _, count) = sharded(group, folder, context_degree=2), tensors_of(PLAIN[0])
    window, said = ductile.Window(model), []
    logging.getLogger("ductile").addFilter(note := lambda record: said.append(record.getMessage()))
    logits = model(input_ids=ids, use_cache=False).logits
    logging.getLogger("ductile").removeFilter(note)
    window.backward(F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum"), count=count)
    mean = window.finish()
    return mean.totals.mean_loss, whole(model, mean.pieces), said


def test_a_direct_call_runs_whole_rows_counts_them_once_and_says_so(ranks, saved):
    result = ranks.run(2, called_directly, saved("llama"))[0]
    assert_like_plain_torch(result, saved("llama"), PLAIN[:1])
    assert ["each context rank runs the whole microbatch" in line for line in result[2]] == [True]


def with_mistakes(group, folder):
    with pytest.raises(InputError, match="a Toy is no transformers model"):
        ductile.shard(toy.Toy(), group, context_degree=2)
    with pytest.raises(InputError, match="ranks 0 and 1 disagree on context_degree"):
        sharded(group, folder, context_degree=1 + group.rank)
    model = ductile.shard(tiny.load_model(folder), group, context_degree=2)
    window, loss = ductile.Window(model), ductile.CausalLoss(model)
    with pytest.raises(InputError, match=r"were given different ones.*window\.turn"):
        loss(*tensors_of(PLAIN[group.rank])[:2])
    ids, labels, _, count = tensors_of(PLAIN[0])
    with pytest.raises(InputError, match="context ranks 0 and 1 share a microbatch"):
        window.backward(loss(ids, labels), count=group.rank)
    window.backward(loss(ids, labels), count=count)
    mean = window.finish()
    return mean.totals.mean_loss, whole(model, mean.pieces)


def test_mistakes_are_refused_on_all_ranks_and_a_model_from_transformers_itself_then_trains(ranks, saved):
    assert_like_plain_torch(ranks.run(2, with_mistakes, saved("llama"))[0], saved("llama"), PLAIN[:1])
