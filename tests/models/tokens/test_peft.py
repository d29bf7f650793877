"""Trained rows and whole modules beside LoRA, against real PEFT."""

import json

import peft
import pytest
import torch
import transformers

import ductile
from ductile import InputError, Lora
from tests.data.support import VOCABULARY, tokenizer
from tests.models.lora.peft_files import save_peft
from tests.models.reference import files_in
from tests.models.tokens.bases import END, PAD, START, TOKENS, save_base, token_rows
from tests.support import packed, tiny
from tests.support.published import load_published, save_wrapper
from tests.support.runs import Runs, slow_except
from tests.support.toy import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = token_rows()
IDS = torch.tensor([ROWS[0]["input_ids"]])
ADAM = {"lr": 0.01, "eps": 0.001, "weight_decay": 0.0}
PLAIN_STEPS = "steps=2", f"optimizer={json.dumps(ADAM | {'clip': None})}"

CASES = {
    "tied": ({}, "{targets: all}"),
    "untied, with spare rows": ({"tied": False, "spare": 7}, "{train: ['*norm']}"),
    "tied, with an adapter on the head": ({}, "{targets: [q_proj, lm_head]}"),
    "tied, with the embedding trained": ({}, "{targets: all, train: [embed_tokens, layers.1.mlp]}"),
    "untied, with too few spare rows": ({"tied": False, "spare": 1}, "{}"),
    "untied, with an adapter on the head": ({"tied": False}, "{targets: [q_proj, lm_head]}"),
    "untied, with the head trained": ({"tied": False}, "{train: lm_head}"),
    "a scaled embedding and capped logits": ({"kind": "gemma2", "final_logit_softcapping": 2.0}, "{}"),
    "a head with a bias": ({"kind": "phi", "tied": False, "head_dim": None, "hidden_size": 40}, "{}"),
    "trained experts": ({"kind": "qwen3_moe"}, "{targets: attention, train: layers.1.mlp}"),
    "routers with buffers": ({"kind": "deepseek_v3", "tied": False}, "{targets: attention, train: mlp.gate}"),
}


def in_peft(adapter, **options):
    """PEFT resizes the base by itself, to the adapter's tokenizer."""
    plain = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return peft.AutoPeftModelForCausalLM.from_pretrained(adapter, **plain, **options).eval()


def logits(model):
    return {"logits": model(IDS).logits.detach()}


@pytest.mark.parametrize(("case",), slow_except(list(zip(list(CASES)[:4])), zip(CASES)))
def test_an_adapter_computes_the_same_in_peft_merged_and_imported_again(ranks, tmp_path, case):
    model, lora = CASES[case]
    base = save_base(tmp_path / "base", **model)
    packed.edit_weights(base, lambda held: held.get("lm_head.bias", torch.empty(0)).normal_())
    runs = Runs(ranks, tmp_path, base, ROWS)
    settings = TOKENS, *PLAIN_STEPS, f"data.eval={runs.data}"
    runs.train("first", 2, *settings, f"lora={lora}")
    adapter = ductile.export(tmp_path / "first", tmp_path / "adapter")
    reference, loss = in_peft(adapter), runs.metrics("first")[-1]["eval_loss"]
    assert tiny.mean_loss(reference, ROWS).item() == pytest.approx(loss, rel=1e-5)

    merged = ductile.export(tmp_path / "first", tmp_path / "merged", merge=True)
    assert_close(logits(tiny.load_model(merged)), logits(reference), 1e-5)
    tied = model.get("tied", True) and "adapter on the head" not in case
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] == tied

    runs.train("second", 1, *settings, f"lora.adapter={adapter}")
    assert runs.metrics("second")[0]["loss"] == pytest.approx(loss, rel=1e-6)
    if "adapter on the head" not in case:  # where PEFT can hold the rows, but cannot train them
        reference = in_peft(adapter, is_trainable=True)
        optimizer = torch.optim.AdamW([p for p in reference.parameters() if p.requires_grad], **ADAM)
        for line in runs.metrics("second")[:2]:
            gradients = tiny.gradients(reference, ROWS)[1].values()
            assert line["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), rel=1e-4)
            optimizer.step()
        again = ductile.export(tmp_path / "second", tmp_path / "again")
        assert_close(logits(in_peft(again)), logits(reference), 1e-4)


@pytest.mark.parametrize(
    ("tied", "settings"),
    slow_except(
        [(True, {"trainable_token_indices": [END, 9, START]})],
        [
            (True, {"trainable_token_indices": [END, 9, START]}),
            (False, {"trainable_token_indices": {"embed_tokens": [START], "lm_head": [END, 9]}}),
            (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
            (False, {"modules_to_save": ["lm_head", "norm"]}),
            (False, {}),
        ],
    ),
)
def test_what_peft_saves_after_a_resize_is_read(ranks, tmp_path, tied, settings):
    base = save_base(tmp_path / "base", tied=tied)
    stock = tiny.load_model(base)
    stock.resize_token_embeddings(PAD + 1)
    reference = peft.get_peft_model(stock, peft.LoraConfig(target_modules=["q_proj"], **settings))
    for parameter in (parameter for parameter in reference.parameters() if parameter.requires_grad):
        parameter.data.normal_(std=0.3)
    reference.save_pretrained(tmp_path / "adapter")
    runs = Runs(ranks, tmp_path, base, ROWS)
    runs.train("run", 2, TOKENS, "steps=1", f"lora.adapter={tmp_path / 'adapter'}")
    assert runs.metrics("run")[0]["loss"] == pytest.approx(tiny.mean_loss(reference, ROWS).item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tied"), [("mistral3", False), ("qwen3_5", False), ("qwen3_5", True)])
def test_a_multimodal_model_gets_its_tokens_under_the_published_names(ranks, tmp_path, kind, tied):
    base = save_wrapper(tmp_path / "base", kind, vocab_size=VOCABULARY, tie_word_embeddings=tied)
    if tied:
        packed.edit_config(base, tie_word_embeddings=True)
        packed.edit_weights(base, lambda held: held.pop("lm_head.weight"))
    tokenizer(None).save_pretrained(base)
    runs = Runs(ranks, tmp_path, base, ROWS)
    settings = TOKENS, *PLAIN_STEPS, f"data.eval={runs.data}"
    runs.train("first", 2, *settings, "lora.train=input_layernorm", *["lora.targets=o_proj,lm_head"] * tied)
    adapter, merged = (ductile.export(tmp_path / "first", tmp_path / str(m), merge=m) for m in (False, True))
    (stock := load_published(base)).resize_token_embeddings(len(transformers.AutoTokenizer.from_pretrained(merged)))
    losses = [
        tiny.mean_loss(m, ROWS).item() for m in (peft.PeftModel.from_pretrained(stock, adapter), load_published(merged))
    ]
    runs.train("second", 1, *settings, f"lora.adapter={adapter}")
    assert [*losses, runs.metrics("second")[0]["loss"]] == pytest.approx([runs.metrics("first")[-1]["eval_loss"]] * 3)


@pytest.mark.slow
def test_a_published_packed_model_gets_new_tokens_even_in_a_packed_head(ranks, tmp_path):
    source = save_base(tmp_path / "source", tied=False)
    base, twin = packed.publish(source, tmp_path / "base", "nf4", lambda key, t: t.ndim == 2 and "embed" not in key)
    tokenizer(None).save_pretrained(base)
    runs = Runs(ranks, tmp_path, base, ROWS)
    runs.train("run", 3, TOKENS, *PLAIN_STEPS, f"data.eval={runs.data}", "lora.train=layers.0.mlp")
    adapter, merged = (ductile.export(tmp_path / "run", tmp_path / str(m), merge=m) for m in (False, True))
    (stock := tiny.load_model(twin)).resize_token_embeddings(PAD + 1)
    for model in (peft.PeftModel.from_pretrained(stock, adapter), tiny.load_model(merged)):
        assert tiny.mean_loss(model, ROWS).item() == pytest.approx(runs.metrics("run")[-1]["eval_loss"], rel=1e-5)


def test_an_adapter_for_other_tokens_is_refused_with_the_line_that_adds_them(ranks, tmp_path):
    runs = Runs(ranks, tmp_path, save_base(tmp_path / "base", spare=7), ROWS)
    runs.train("first", 1, TOKENS, "lora={}", "steps=1")
    adapter = ductile.export(tmp_path / "first", tmp_path / "adapter")
    assert files_in(adapter)["base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"].shape == (
        3,
        38,
    )
    assert transformers.GenerationConfig.from_pretrained(adapter).eos_token_id == [END, 2]
    for tokens in ("tokens={}", "tokens.add=[<|im_end|>, <|im_start|>, <|pad|>]"):
        with pytest.raises(InputError, match=r'tokens: \{add: \["<\|im_start\|>", "<\|im_end\|>", "<\|pad\|>"\]\}'):
            runs.train("second", 1, tokens, f"lora.adapter={adapter}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules_to_save": ["lm_head"]}, "has trained model.embed_tokens.weight and lm_head.weight apart"),
        ({"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4]}}, "rows of lm_head alone"),
    ],
)
def test_an_adapter_that_has_untied_a_tied_head_is_refused(llama, tmp_path, settings, message):
    adapter = save_peft(llama, tmp_path, target_modules=["q_proj"], **settings)
    with pytest.raises(InputError, match=message):
        ductile.open_model(str(llama), lora=Lora(adapter=str(adapter)))


def test_a_model_in_memory_takes_an_adapters_rows_and_modules(tmp_path):
    base = save_base(tmp_path / "base")
    settings = {
        "target_modules": ["q_proj"],
        "modules_to_save": ["norm"],
        "trainable_token_indices": [*IDS[0, 1:3].tolist()],
    }
    reference = peft.get_peft_model(tiny.load_model(base), peft.LoraConfig(**settings))
    for parameter in (parameter for parameter in reference.parameters() if parameter.requires_grad):
        parameter.data.normal_(std=0.3)
    reference.save_pretrained(tmp_path / "adapter")
    ductile.adapt(module := tiny.load_model(base), Lora(adapter=str(tmp_path / "adapter")))
    ids = IDS % VOCABULARY
    assert_close({"": module(ids).logits}, {"": reference(ids).logits}, 1e-5)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (Lora(train=["embed_token"]), "embed_token matches no module with weights. Did you mean embed_tokens"),
        (Lora(train=["self_attn"]), "q_proj is trained in full, so it cannot have an adapter"),
        (Lora(targets=["lm_head"], train=["embed_tokens"]), "lm_head is trained in full"),
    ],
)
def test_modules_that_cannot_be_trained_are_refused_by_name(llama, lora, message):
    with pytest.raises(InputError, match=message):
        ductile.open_model(str(llama), lora=lora)
