"""The tokenizer and the first rows of a model with new tokens, as transformers loads its export."""

import json
import re

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import ductile
from ductile import InputError
from ductile.layout.piece import Piece
from ductile.models.description import Description, find_model
from ductile.models.open import with_weights
from ductile.models.score_head import build_model
from ductile.models.tokens.vocabulary import NewTokens, with_tokens
from tests.data.support import SPECIALS, VOCABULARY
from tests.models.reference import files_in
from tests.models.tokens.bases import CHATML, CHATS, END, PAD, START, TOKENS, save_base
from tests.support import packed
from tests.support.runs import Runs

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), tied=False, spare=1)


@pytest.mark.parametrize(("tied", "spare"), [(True, 0), (False, 7)])
def test_an_export_has_the_old_rows_and_new_ones_around_their_mean(ranks, tmp_path, tied, spare):
    base = save_base(tmp_path / "base", tied=tied, spare=spare)
    names = [EMBEDDING] if tied else [EMBEDDING, HEAD]
    packed.edit_weights(base, lambda held: [held[n][:VOCABULARY].add_(torch.randn(38) * 3) for n in names])
    runs = Runs(ranks, tmp_path, base, CHATS)
    said = runs.train("run", 3, TOKENS, CHATML, "steps=1", "optimizer.lr=0")
    assert f"New tokens: <|im_start|> ({START}), <|im_end|> ({END}), <|pad|> ({PAD})" in said
    export = ductile.export(tmp_path / "run", tmp_path / "export")
    for old, new in ((files_in(base)[name], files_in(export)[name]) for name in names):
        assert len(new) == max(len(old), PAD + 1)
        assert torch.equal(new[:START], old[:START]) and torch.equal(new[PAD + 1 :], old[PAD + 1 :])
        noise = (new[START : PAD + 1] - old[:START].mean(dim=0)) / old[:START].std(dim=0)
        assert noise.std().item() == pytest.approx(0.1, rel=0.25) and noise.mean().abs() < 0.03
        assert torch.pdist(noise).min() > 0.5

    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.pad_token_id) == (PAD + 1, END, PAD)
    assert tokenizer.encode("<|im_start|><|im_end|>", add_special_tokens=False) == [START, END]
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    assert (model.generation_config.eos_token_id, model.generation_config.pad_token_id) == ([END, 2], PAD)
    assert not (export / "new_tokens.json").exists()


@pytest.fixture(scope="module")
def extended(base):
    description = with_tokens(Description.read(str(base), base), ["<a>", "<b>", "<c>"], None, None)
    module = build_model(description, torch.float32)
    return with_weights(module, description, str(base), torch.float32, None, None).weights


@settings(max_examples=25)
@given(world=st.integers(2, 300), name=st.sampled_from([EMBEDDING, HEAD]))
def test_pieces_that_cut_through_the_new_rows_add_up_to_the_whole(extended, world, name):
    def read(piece):
        extended(name, piece.span, out := torch.full([len(piece.span)], torch.nan))
        return out

    shape = (VOCABULARY + 3, 38)
    assert torch.equal(torch.cat([read(Piece(shape, rank, world)) for rank in range(world)]), read(Piece(shape)))


def test_a_known_token_keeps_its_id_and_only_control_tokens_are_special(base):
    description = with_tokens(Description.read(str(base), base), ["<end>", "hi", "<think>", "<|a|>"], None, "<turn>")
    tokenizer = description.tokenizer()
    ids = tokenizer.encode("<end><think><|a|>", add_special_tokens=False)
    assert ids == [SPECIALS.index("<end>"), VOCABULARY, VOCABULARY + 1]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>"
    assert NewTokens.of(description).ids == (VOCABULARY, VOCABULARY + 1)
    assert json.loads(description.files["config.json"])["pad_token_id"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("without", ["nothing", "tokenizer.json"])
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_a_real_tokenizer_gives_what_transformers_gives_after_add_tokens(model, without):
    files = Description.read(model, find_model(model)).files
    original = Description(model, {name: data for name, data in files.items() if name != without})
    stock, ours = original.tokenizer(), with_tokens(original, ["<think>", "Ductile"], "<|end|>", None).tokenizer()
    stock.add_tokens(["<think>", "Ductile"])
    stock.add_special_tokens({"eos_token": "<|end|>"})
    text = "A Ductile<think> café\n<|end|> x<|endoftext|>"
    assert (ours.encode(text), len(ours), ours.eos_token_id) == (stock.encode(text), len(stock), stock.eos_token_id)


def test_a_model_with_a_second_table_of_tokens_cannot_grow(base):
    description = with_tokens(Description.read(str(base), base), ["<a>", "<b>"], None, None)
    module = build_model(description, torch.float32)
    module.model.embed_tokens_per_layer = torch.nn.Embedding(VOCABULARY + 1, 4, device="meta")
    with pytest.raises(InputError, match=r"cannot grow past 266, because model\.embed_tokens_per_layer also has"):
        with_weights(module, description, str(base), torch.float32, None, None)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tokens.eos=2", "should be the token's text"),
        ("tokens.add=[café]", "would decode the new token 'café' as"),
        ("lora.tokens=[<|x|>]", r"'<\|x\|>' is no token of .* A new one goes in tokens.add"),
        ("eos_token=<|x|>", "Did you mean tokens.eos"),
    ],
)
def test_mistaken_tokens_are_refused_before_anything_is_written(ranks, tmp_path, base, setting, message):
    with pytest.raises(InputError, match=message):
        Runs(ranks, tmp_path, base).train("run", 2, setting)
    assert not (tmp_path / "run").exists()


def test_a_frozen_embedding_with_new_tokens_gets_a_warning(ranks, tmp_path, base):
    said = Runs(ranks, tmp_path, base).train("run", 1, TOKENS, "freeze=['*embed*']", stop=0)
    assert f"`freeze` holds {EMBEDDING}, so" in said and f"holds {HEAD}" not in said


def test_a_model_without_a_tokenizer_gets_no_tokens(runs):
    with pytest.raises(InputError, match="`tokens` needs the model's tokenizer"):
        runs.train("run", 1, TOKENS)


def test_a_template_with_unknown_tokens_is_refused_with_a_line_that_works(ranks, tmp_path, base, command):
    recipe = Runs(ranks, tmp_path, base, CHATS).recipe
    code, _, error = command("data", recipe, CHATML, "tokens.add=<think>")
    (line,) = re.findall(r"tokens: \{.*?\}", " ".join(error.split()))
    assert (code, line) == (2, 'tokens: {add: ["<think>", "<|im_start|>", "<|im_end|>"]}')
    recipe.write_text(f"{recipe.read_text()}{line}\n")
    assert "<|im_start|>assistant\n⟦yes<|im_end|>⟧" in command("data", recipe, CHATML)[1]
    plan = "plan", recipe, CHATML, "--ranks", 1, "--json"
    sizes = [json.loads(command(*plan, *more)[1]) for more in ([], ["tokens.pad=<|pad|>"])]
    assert sizes[1]["parameters"] - sizes[0]["parameters"] == 2 * 38


def test_tokens_that_are_meant_as_text_need_no_place_in_the_vocabulary(ranks, tmp_path, command):
    base = save_base(tmp_path / "base")
    source = "{# <|note|> #}{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}"
    (template := tmp_path / "template.jinja").write_text(source)
    arguments = "data", Runs(ranks, tmp_path, base, CHATS).recipe, f"data.chat_template={template}"
    assert "writes <|system|>, <|user|>, <|assistant|>, which" in " ".join(command(*arguments)[2].split())
    assert command(*arguments, "tokens.as_text=<|system|>,<|user|>,<|assistant|>")[0] == 0
    (base / "chat_template.jinja").write_text(f"{{{{ bos_token }}}}{source}")  # so the model knows them as text
    assert command(*arguments)[0] == command(*arguments[:2])[0] == 0
