"""New tokens together with quantised bases, untrained layers, score heads and overridden configs."""

from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import transformers

import ductile
from tests.data.support import VOCABULARY, tokenizer
from tests.models.formats import scaled
from tests.models.reference import files_in
from tests.models.tokens.bases import PAD, TOKENS, save_base, token_rows
from tests.support import packed, tiny
from tests.support.published import config_in, load_published, save_wrapper
from tests.support.runs import Runs, train_here

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = token_rows()


@pytest.fixture
def train(alone, tmp_path):
    """Train with the new tokens, and return the last evaluation's loss."""

    def run(base, *overrides, rows=ROWS, **request):
        runs = Runs(None, tmp_path, base, rows)
        said = train_here(alone, runs.recipe, [TOKENS, "steps=2", f"data.eval={runs.data}", *overrides], **request)
        assert isinstance(said, str), said
        return runs.metrics("run")[-1]["eval_loss"]

    return run


def with_adapter(stock, run):
    adapter = ductile.export(run, run.with_name("adapter"))
    stock.resize_token_embeddings(len(transformers.AutoTokenizer.from_pretrained(adapter)))
    return peft.PeftModel.from_pretrained(stock, adapter).eval()


@pytest.mark.parametrize("lora", [False, True])
def test_an_mtp_layers_own_embedding_and_head_grow_with_the_vocabulary(train, tmp_path, lora):
    base = save_base(tmp_path / "base", "deepseek_v3", tied=False)
    copies = {"embed_tokens": "model.embed_tokens.weight", "shared_head.head": "lm_head.weight"}
    copies = {f"{scaled.MTP}.{own}.weight": main for own, main in copies.items()}
    packed.edit_weights(base, lambda held: held.update({key: held[main] * 2 for key, main in copies.items()}))
    train(base, *["lora={}"] * lora)
    exported = ductile.export(tmp_path / "run", tmp_path / "export", merge=lora)
    tensors = files_in(exported)
    for key, main in copies.items():
        assert len(tensors[key]) == config_in(exported)["vocab_size"] == PAD + 1
        assert torch.equal(tensors[key], torch.cat([files_in(base)[key], tensors[main][VOCABULARY:]]))


def test_the_base_loads_with_an_adapters_overridden_config_also_after_a_resume(train, tmp_path):
    base = save_base(tmp_path / "base", tied=False)
    train(base, "lora={}", "config.rope_theta=500")
    loss = train(base, "lora={}", "config.rope_theta=2", "steps=3", accept_changes=True)
    adapter = ductile.export(tmp_path / "run", tmp_path / "first")
    config = transformers.AutoConfig.from_pretrained(adapter / "base_config.json")
    adapted = with_adapter(transformers.AutoModelForCausalLM.from_pretrained(base, config=config), tmp_path / "run")
    merged = load_published(ductile.export(tmp_path / "run", tmp_path / "merged", merge=True))
    assert [tiny.mean_loss(model, ROWS).item() for model in (adapted, merged)] == pytest.approx([loss] * 2, rel=1e-6)
    assert config.rope_parameters["rope_theta"] == merged.config.rope_parameters["rope_theta"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("name", "wrapper"), [("fp8 blocks", None), ("mxfp4", None), ("fp8 per tensor", "mistral3"), ("mxfp8", "qwen3_5")]
)
def test_a_quantised_model_gets_new_tokens(train, tmp_path, name, wrapper, lora):
    form = scaled.FORMATS[name]
    if wrapper:
        tokenizer(None).save_pretrained(source := save_wrapper(tmp_path / "source", wrapper, vocab_size=VOCABULARY))
        form = replace(form, chosen="proj")
    else:
        sizes = form.sizes | ({"head_dim": None} if form.kind == "deepseek_v3" else {})
        source = save_base(tmp_path / "source", form.kind, tied=False, **sizes)
    base, twin = scaled.publish(source, tmp_path / "base", form)
    loss = train(base, *["lora={}"] * lora)
    models = [load_published(ductile.export(tmp_path / "run", tmp_path / "export", merge=lora))]
    models += [with_adapter(load_published(twin), tmp_path / "run")] if lora else []
    assert [tiny.mean_loss(model, ROWS).item() for model in models] == pytest.approx([loss] * len(models), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_moe"])
def test_a_score_head_on_a_quantised_or_multimodal_model_scores_the_same_in_peft_and_merged(train, tmp_path, kind):
    if kind == "qwen3_5":
        base = twin = save_wrapper(tmp_path / "base", kind, vocab_size=VOCABULARY)
        tokenizer(None).save_pretrained(base)
    else:
        base, twin = scaled.publish(save_base(tmp_path / "source", kind), tmp_path / "base", scaled.FORMATS["mxfp8"])
    rows = [row | {"label": number / 4} for number, row in enumerate(ROWS)]
    loss = train(base, "lora={}", "objective.name=regress", rows=rows)
    load = partial(transformers.AutoModelForSequenceClassification.from_pretrained, experts_implementation="eager")
    merged = load(ductile.export(tmp_path / "run", tmp_path / "merged", merge=True))
    for model in (merged, with_adapter(load(twin, num_labels=1), tmp_path / "run")):
        errors = [model(torch.tensor([row["input_ids"]])).logits.item() - row["label"] for row in rows]
        assert sum(error**2 for error in errors) / len(rows) == pytest.approx(loss, rel=1e-4)
