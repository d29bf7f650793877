"""Generating with a sharded model: transformers' own tokens, on any layout."""

import random
import runpy
from collections import Counter

import pytest
import torch
import transformers

import ductile
from tests.data.support import save_chat_model
from tests.support import tiny
from tests.support.paths import ROOT
from tests.support.runs import HEADS

PROMPTS = [[random.Random(n * 20 + i).randrange(3, tiny.VOCABULARY) for i in range(2 + n % 5)] for n in range(7)]
SENSITIVE = {"initializer_range": 0.4, "tie_word_embeddings": False}
FAMILIES = {
    "llama": {"attention_dropout": 0.3},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 3.0},
    "gpt2": {"max_position_embeddings": 12, "head_dim": None},
    "mamba": {"state_size": 4},
}


def answers_of(group, folder, sampling, dtype=torch.float32, layout=None, **options):
    opened = ductile.open_model(str(folder), dtype)
    model = ductile.shard(opened.module, group, weights=opened.weights, **(layout or {}))
    answers = ductile.generate(model, PROMPTS, sampling, **options)
    assert model.module.training
    return answers


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_are_those_of_full_forward_passes_in_transformers(alone, tmp_path, family):
    stock = tiny.load_model(tiny.save_model(tmp_path, family, **SENSITIVE | FAMILIES[family]))
    stop_ids, most, expected = range(0, tiny.VOCABULARY, 9), 12 if family == "gpt2" else 99, []
    for prompt in PROMPTS:
        answer = []
        while len(answer) < 8 and len(prompt + answer) < most and not (answer and answer[-1] in stop_ids):
            answer.append(int(stock(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0, -1].argmax()))
        expected.append(answer)
    assert len({len(answer) for answer in expected}) > 1
    for micro_rows in (1, 3):
        assert answers_of(alone, tmp_path, ductile.Sampling(8), stop_ids=stop_ids, micro_rows=micro_rows) == expected


def test_each_token_runs_alone_after_the_prompt(alone, llama):
    opened, lengths = ductile.open_model(str(llama)), []
    opened.module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].shape[1]))
    ductile.generate(ductile.shard(opened.module, alone, weights=opened.weights), [[5, 6, 7]], ductile.Sampling(4))
    assert lengths == [3, 1, 1, 1]


def test_sampled_answers_are_the_same_on_any_layout(ranks, tmp_path):
    folder, sampling = tiny.save_mixture(tmp_path, "qwen3_moe"), ductile.Sampling(6, 1.0, top_p=0.9, seed=3)
    options = {"dtype": torch.bfloat16, "stop_ids": range(0, tiny.VOCABULARY, 5), "micro_rows": 2}
    (expected,) = ranks.run(1, answers_of, folder, sampling, **options)
    for world, layout in (
        (2, {"replicas": 2}),
        (3, {"expert_degree": 3, "owners": [0, 1, 1, 5], "keep_gathered": True}),
    ):
        assert ranks.run(world, answers_of, folder, sampling, layout=layout, **options) == [expected] * world
    assert ranks.run(1, answers_of, folder, sampling, first_row=1, **options) != [expected]


def test_tensor_ranks_generate_together(ranks, tmp_path):
    folder = tiny.save_model(tmp_path, "llama", hidden_size=36, **HEADS, **SENSITIVE)
    (expected,) = ranks.run(1, answers_of, folder, ductile.Sampling(4))
    assert ranks.run(2, answers_of, folder, ductile.Sampling(4), layout={"tensor_degree": 2}) == [expected] * 2


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1.0}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [p**2 / 0.345 for p in (0.1, 0.5, 0.15, 0.25)]),
        ({"temperature": 1.0, "top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 1.0, "top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(options, shares):
    logits, sampling = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), ductile.Sampling(**options)
    counts = Counter(sampling.choose(logits, row, place) for row in range(60) for place in range(50))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert {*counts} == {token for token, share in enumerate(shares) if share}


def _refusal(group, folder):
    opened = ductile.open_model(str(folder))
    model = ductile.shard(opened.module, group, weights=opened.weights)
    messages = []
    for prompts in ([[3], [4 + group.rank]], [[3], []], [[tiny.VOCABULARY]], ["text"]):
        with pytest.raises(ductile.InputError) as error:
            ductile.generate(model, prompts)
        messages.append(str(error.value))
    return messages


def test_bad_prompts_are_refused_on_all_ranks(ranks, llama):
    first, second = ranks.run(2, _refusal, llama)
    assert first == second
    for message, words in zip(
        first, ["disagree on the prompts", "prompt 1 is empty", "outside", "token ids"], strict=True
    ):
        assert words in message


def _grpo(group, model, run, stop_at):
    transformers.logging.set_verbosity_error()
    example = runpy.run_path(str(ROOT / "examples/grpo.py"))["main"]
    example.__globals__.update(SAMPLING=ductile.Sampling(5, 1.0), reward=lambda answer: sum(map(ord, answer)) % 7)
    example(str(model), str(run), stop_at, group)


def test_the_grpo_example_ends_on_the_same_bytes_on_any_ranks(ranks, tmp_path):
    model = save_chat_model(tmp_path / "model")
    ranks.run(1, _grpo, model, tmp_path / "unbroken", 8)
    ranks.run(2, _grpo, model, tmp_path / "moved", 5)
    assert ductile.Checkpoint(tmp_path / "moved").manifest.window.totals.microbatches == 1
    ranks.run(3, _grpo, model, tmp_path / "moved", 8)
    assert ductile.diff(tmp_path / "unbroken", tmp_path / "moved") == []
    assert ductile.Checkpoint(tmp_path / "moved").tensor("weights/model.layers.0.self_attn.v_proj.lora_B").any()
