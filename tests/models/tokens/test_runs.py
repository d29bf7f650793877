"""Runs with new tokens and trained rows: their bytes, their resumes, their frozen models, and what they learn."""

import json
import math
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers

import ductile
from ductile import InputError
from tests.data.support import SPECIALS, TURNS, chat
from tests.gpu.runs import GpuRuns
from tests.models.reference import files_in
from tests.models.tokens.bases import CHATML, CHATS, END, START, TOKENS, save_base, token_rows
from tests.support import packed
from tests.support.runs import HEADS, Runs, assert_same_run, layout, slow_except, train_here

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHORT = "steps=2", "batch.step_rows=5"
LORA = "lora={rank: 3, dropout: 0.1, targets: all, train: ['*norm']}"
KINDS = {
    "in full": ({"tied": False, "spare": 1}, ()),
    "lora on nf4 experts": ({"kind": "qwen3_moe"}, (LORA, "quantize=nf4", "precision=bf16", "optimizer.name=muon")),
    "lora, untied": ({"tied": False}, (LORA,)),
    "lora in fp16": ({"tied": False, "spare": 9}, (LORA, "precision=fp16")),
    "lora on a random base": ({}, (LORA, "init=random", "lora.targets=[q_proj, lm_head]")),
    "lora with the embedding": ({}, (LORA, "lora.train=lm_head", "precision=bf16")),
}


@pytest.mark.parametrize(("kind",), slow_except(list(zip(list(KINDS)[:3])), zip(KINDS)))
def test_the_bytes_are_the_same_on_1_2_and_3_ranks_with_a_stop_inside_a_window(ranks, tmp_path, kind):
    model, keys = KINDS[kind]
    runs = Runs(ranks, tmp_path, save_base(tmp_path / "base", **model), CHATS * 2)
    settings, owners = (TOKENS, CHATML, *SHORT, *keys), [layout(3, [0, 1, 1, 5])] * ("kind" in model)
    runs.train("unbroken", 1, *settings)
    assert "inside step 2" in runs.train("moved", 2, *settings, stop=7)
    runs.train("moved", 3, *settings, *owners, "recompute=true", "keep_gathered=false")
    assert_same_run(runs, "moved")
    moments = [tensor for key, tensor in runs.tensors("moved", "optimizer/").items() if "token_rows" in key]
    assert all(tensor.any() for tensor in moments) and bool(moments) == (LORA in keys and "embedding" not in kind)


@pytest.mark.slow
def test_the_bytes_are_the_same_at_a_fixed_tensor_degree(ranks, tmp_path):
    runs = Runs(ranks, tmp_path, save_base(tmp_path / "base", hidden_size=36, **HEADS), CHATS * 2)
    settings = TOKENS, CHATML, *SHORT, "lora={train: [layers.0.mlp]}"
    runs.train("unbroken", 2, *settings, "layout.tensor=2")
    runs.train("moved", 4, *settings, "layout.tensor=2", stop=7)
    runs.train("moved", 2, *settings, "layout.tensor=2")
    assert_same_run(runs, "moved")
    runs.train("alone", 1, *settings)
    assert runs.metrics("moved")[-1]["loss"] == pytest.approx(runs.metrics("alone")[-1]["loss"], rel=1e-4)


@pytest.mark.slow
def test_on_gpus_the_bytes_are_the_same_and_the_loss_is_the_cpus(gpu_ranks, ranks, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    base = save_base(tmp_path / "base", **sizes)
    runs, settings = GpuRuns(gpu_ranks, tmp_path, base, token_rows()), (TOKENS, "lora.train=norm", "steps=2")
    settings += ("batch.step_rows=3", "precision=bf16")
    assert "cross_entropy" in runs.train("unbroken", 1, *settings)
    runs.train("moved", 2, *settings, stop=5)
    runs.train("moved", 1, *settings)
    assert_same_run(runs, "moved")
    Runs(ranks, tmp_path, base, token_rows()).train("cpu", 1, *settings)
    assert runs.metrics("moved")[-1]["loss"] == pytest.approx(runs.metrics("cpu")[-1]["loss"], rel=5e-3)


def test_a_resume_keeps_its_tokens_and_its_cached_rows_and_needs_no_folder(ranks, tmp_path):
    runs = Runs(ranks, tmp_path, save_base(tmp_path / "base"), CHATS)
    settings = TOKENS, CHATML, *SHORT, f"data.cache={tmp_path / 'cache'}", "data.max_length=64"
    runs.train("run", 1, *settings, stop=1)
    cached = set((tmp_path / "cache").rglob("rows.bin"))
    for change in ("tokens.add=[<|im_start|>, <x>]", "tokens.pad=null"):
        with pytest.raises(InputError, match="the saved state cannot serve this recipe: tokens"):
            runs.train("run", 1, *settings, change, f"data.cache={tmp_path / 'other'}", accept=True)
    runs.train("run", 1, *settings, stop=1)
    shutil.rmtree(tmp_path / "base")
    runs.train("run", 2, *settings)
    assert len(cached) == 1 and set((tmp_path / "cache").rglob("rows.bin")) == cached


def test_a_run_from_before_rows_were_trained_and_templates_checked_goes_on_as_it_was(alone, ranks, tmp_path):
    runs = Runs(ranks, tmp_path, save_base(tmp_path / "base"), CHATS)
    (template := tmp_path / "template.jinja").write_text(TURNS.replace("<turn>", "<|turn|>"))
    settings = *SHORT, "lora={}", f"data.chat_template={template}"
    with (
        mock.patch("ductile.training.prepare.choose_token_rows"),
        mock.patch("ductile.training.inputs.tokenizer._require_template_tokens"),
    ):
        for name, stop in (("unbroken", None), ("old", 3)):
            train_here(alone, runs.recipe, [*settings, f"output={tmp_path / name}"], microbatches=stop)
    assert "Trained rows" not in runs.train("old", 2, *settings)
    assert_same_run(runs, "old")


def trained_rows(said):
    return next((line.partition(": ")[2] for line in said.splitlines() if line.startswith("Trained rows")), None)


def test_rows_are_trained_for_the_tokens_in_the_data_that_the_base_never_learned(ranks, tmp_path):
    base, turn, end = save_base(tmp_path / "base", tied=False), SPECIALS.index("<turn>"), SPECIALS.index("<end>")
    runs = Runs(ranks, tmp_path, base, CHATS)
    (template := tmp_path / "template.jinja").write_text(TURNS)

    def rows(*settings):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return trained_rows(runs.train("run", 1, "lora={}", *settings, stop=0))

    assert rows(f"data.chat_template={template}") == "<turn>, <end>"  # The model has no template that writes them.
    shutil.copy(template, base / "chat_template.jinja")
    assert rows() is rows(f"data.chat_template={template}") is None
    packed.edit_weights(base, lambda held: held["model.embed_tokens.weight"][turn].mul_(1e-3))
    assert rows() == "<turn>"
    packed.edit_weights(base, lambda held: held["lm_head.weight"][end].copy_(held["lm_head.weight"][0] * 1.01))
    assert rows() == "<turn>, <end>"
    assert (rows("lora.tokens=[]"), rows("lora.tokens=hi")) == (None, "hi")


def test_a_blank_row_of_the_head_starts_at_the_usual_length_on_any_ranks(ranks, tmp_path):
    base, end = save_base(tmp_path / "base", tied=False), SPECIALS.index("<end>")
    (base / "chat_template.jinja").write_text(TURNS)
    packed.edit_weights(base, lambda held: held["lm_head.weight"][end].zero_())
    runs = Runs(ranks, tmp_path, base, CHATS)
    for world in (1, 3):
        runs.train(str(world), world, "lora={}", "steps=1", "optimizer.lr=0")
    assert_same_run(runs, "1", "3")
    head, stored = (
        files_in(f)["lm_head.weight"] for f in (ductile.export(tmp_path / "1", tmp_path / "m", merge=True), base)
    )
    assert (head != stored).any(dim=1).nonzero().tolist() == [[end]]
    assert head[end].norm().item() == pytest.approx(stored.norm(dim=1).median().item(), rel=0.5)


def answer(model, folder, question):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(chat(question)["messages"], add_generation_prompt=True, return_tensors="pt")
    stops = transformers.GenerationConfig.from_pretrained(folder)
    stops.max_new_tokens = 12
    return tokenizer.decode(model.generate(**asked, generation_config=stops)[0, asked["input_ids"].shape[1] :])


def answers_through_peft_and_merged(run, question):
    adapter, merged = (ductile.export(run, run.with_name(f"{run.name}-{m}"), merge=m) for m in (False, True))
    return [
        answer(peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32), adapter, question),
        answer(transformers.AutoModelForCausalLM.from_pretrained(merged), merged, question),
    ]


def test_a_base_whose_end_token_was_never_trained_learns_to_stop_with_lora(ranks, tmp_path):
    base = save_base(tmp_path / "base", tied=False, num_hidden_layers=1)
    (base / "chat_template.jinja").write_text(TURNS)

    def forget(held):
        held["lm_head.weight"].mul_(10)
        held["lm_head.weight"][3:5] = held["model.embed_tokens.weight"][3:5] = 0

    packed.edit_weights(base, forget)
    settings = "lora.targets=all", "steps=40", "batch.step_rows=1", "optimizer={lr: 0.02}"
    Runs(ranks, tmp_path, base, CHATS[:1]).train("run", 1, *settings)
    assert answers_through_peft_and_merged(tmp_path / "run", "q") == ["yes<end>"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "end", "keys"),
    [
        ("<|turn|>", "<|end_turn|>", ["tokens={add: [<|turn|>], eos: <|end_turn|>}"]),
        ("<|im_start|>", "<|im_end|>", [CHATML]),  # which its tokenizer has, and its weights have not learned
    ],
)
def test_smollm2_base_with_turn_tokens_and_lora_answers_and_stops(ranks, tmp_path, start, end, keys):
    question = "How many legs have three ducks?"
    (template := tmp_path / "template.jinja").write_text(TURNS.replace("<turn>", start).replace("<end>", end))
    runs = Runs(ranks, tmp_path, "HuggingFaceTB/SmolLM2-135M", [chat(question, "Six.")])
    settings = f"data.chat_template={template}", "lora={}", "steps=20", "batch.step_rows=1", "optimizer={lr: 3e-3}"
    assert trained_rows(runs.train("run", 1, *settings, *keys)) == f"{start}, {end}"
    assert answers_through_peft_and_merged(tmp_path / "run", question) == [f"Six.{end}"] * 2


PAIRS = [{"prompt": "q", "chosen": "yes<|im_end|>", "rejected": "<|im_start|>no"}] * 2


@pytest.mark.parametrize("lora", ["null", "{}", "{train: [lm_head, norm]}"])
def test_the_reference_of_dpo_has_the_new_rows_and_stays_as_it_was(ranks, tmp_path, lora):
    runs = Runs(ranks, tmp_path, save_base(tmp_path / "base", tied=False), PAIRS)
    settings = TOKENS, f"lora={lora}", "objective.name=dpo", "steps=2", "batch.step_rows=2"
    runs.train("run", 2, *settings)
    runs.train("named", 1, *settings, f"objective.reference={tmp_path / 'base'}")
    losses = [[line["loss"] for line in runs.metrics(name)] for name in ("run", "named")]
    assert losses[0][0] == pytest.approx(math.log(2), rel=1e-6) and losses[0][1] < 0.69
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_teacher_must_give_the_new_tokens_the_same_ids(ranks, tmp_path):
    base, teacher = save_base(tmp_path / "base"), save_base(tmp_path / "teacher", spare=9, hidden_size=20)
    runs = Runs(ranks, tmp_path, base, token_rows())
    settings = TOKENS, "lora={}", f"objective={{name: distill, teacher: {teacher}}}", "steps=1"
    assert f"{teacher} has never learned <|im_start|>, <|im_end|>, <|pad|>" in runs.train("run", 1, *settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(teacher)
    tokenizer.add_tokens(["<|im_end|>", "<|im_start|>"])
    tokenizer.save_pretrained(teacher)
    with pytest.raises(InputError, match=r"the token '<\|im_start\|>' has another id in each"):
        runs.train("other", 1, *settings)


def test_a_reward_model_with_new_tokens_scores_the_same_in_peft_and_merged(ranks, tmp_path):
    runs = Runs(ranks, tmp_path, save_base(tmp_path / "base"), PAIRS)
    runs.train("run", 2, TOKENS, "lora={}", "objective.name=reward", "steps=3", "batch.step_rows=2")
    adapter, merged = (ductile.export(tmp_path / "run", tmp_path / str(merge), merge=merge) for merge in (False, True))
    assert json.loads((adapter / "adapter_config.json").read_text())["modules_to_save"] == ["score"]
    ids = torch.tensor([[START, 9, END]])
    ours = transformers.AutoModelForSequenceClassification.from_pretrained(merged)(ids).logits
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=1)(ids).logits
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5) and ours.abs() > 0.01
