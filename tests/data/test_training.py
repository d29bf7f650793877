"""Users' data through the command and on real ranks."""

import json
import re

import pytest

from ductile import InputError
from ductile.models.description import Description
from ductile.recipe.parser import read_recipe
from tests.data.readers.files import table
from tests.data.support import TURNS, chat, jsonl, save_chat_model
from tests.support import tiny
from tests.support.runs import Runs
from tests.support.toy import assert_close, assert_same_bits

MIXED = "data.train=[{path: %s/chats.jsonl, weight: 3}, {path: %s/texts.csv, weight: 1}]"


@pytest.fixture
def runs(ranks, tmp_path, chat_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chats.jsonl").write_text(jsonl(*(chat("q" * n, "a" * (n % 5 + 1)) for n in range(1, 20))))
    (tmp_path / "texts.csv").write_text(table([["Text"], *(["word " * n] for n in range(1, 30, 3))]))
    return Runs(ranks, tmp_path, chat_model)


def test_a_packed_mixture_ends_on_the_same_bits_on_any_ranks_with_any_stops_and_any_evaluation(runs):
    data = MIXED % (runs.folder, runs.folder), "data.pack=true", "data.max_length=96", "batch.micro_rows=2", "steps=5"
    evaluated = *data, f"data.eval={runs.folder}/chats.jsonl", "logging.eval_every_steps=2"
    runs.train("unevaluated", 1, *data)
    runs.train("unbroken", 1, *evaluated)
    for world, stop in ((2, 4), (3, 4), (2, None)):
        runs.train("moved", world, *evaluated, f"data.cache={runs.folder}/cache-{world}", stop=stop)
    assert_same_bits(runs.tensors("moved"), runs.tensors("unbroken"))
    assert_same_bits(runs.tensors("moved"), runs.tensors("unevaluated"))
    assert runs.metrics("moved") == runs.metrics("unbroken")
    assert [line["step"] for line in runs.metrics("moved") if "eval_loss" in line] == [2, 4, 5]
    with pytest.raises(InputError, match=r"the rows of \S*chats\.jsonl, \S*texts\.csv are not those"):
        runs.train("moved", 1, data[0].replace("weight: 3", "weight: 2"), *data[1:])


def test_a_packed_lora_run_keeps_its_bits_and_tokenises_once(runs):
    settings = f"data={{train: {runs.folder}/chats.jsonl, pack: true, max_length: 96, cache: {runs.folder}/cache}}"
    runs.train("unbroken", 1, settings, "lora={dropout: 0.1}", "steps=2")
    for world, stop in ((2, 3), (3, None)):
        runs.train("moved", world, settings, "lora={dropout: 0.1}", "steps=2", stop=stop)
    assert_same_bits(runs.tensors("moved"), runs.tensors("unbroken"))
    assert len(list(runs.folder.glob("cache/*/rows.bin"))) == 1


def test_packed_and_unpacked_chats_give_the_same_gradients_and_evaluation(ranks, runs):
    runs = Runs(ranks, runs.folder, save_chat_model(runs.folder / "model"))
    chats = f"{runs.folder}/chats.jsonl"
    # With no memory and no clipping, AdamW's first moment is the gradient.
    settings = f"data={{train: {chats}, eval: {chats}, max_length: 96}}", "batch.step_rows=19", "steps=1"
    settings += ("optimizer={lr: 0, betas: [0, 0], clip: null}",)
    assert "19 rows" in runs.train("unpacked", 2, *settings)
    assert "8 rows" in runs.train("packed", 3, *settings, "data.pack=true")
    packed, unpacked = (
        {k: v for k, v in runs.tensors(run).items() if "exp_avg/" in k} for run in ("packed", "unpacked")
    )
    assert packed and all(gradient.any() for gradient in packed.values())
    assert_close(packed, unpacked, 1e-5)
    ours, theirs = runs.metrics("packed")[0], runs.metrics("unpacked")[0]
    assert ours.pop("initial") == pytest.approx(theirs.pop("initial"), rel=1e-5)
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_packing_is_refused_for_a_recurrent_model_before_anything_is_written(runs, command):
    code, _, err = command("train", "recipe.yaml", f"model={tiny.save_model('mamba', 'mamba')}", "data.pack=true")
    assert (code, "documents cannot be packed" in err, (runs.folder / "run").exists()) == (2, True, False)


def test_a_chat_template_from_the_recipe_is_used_and_exported(runs, command):
    (runs.folder / "mine.jinja").write_bytes(TURNS.replace("<turn>", "#").replace("\n", "\r\n").encode("utf-8-sig"))
    settings = f"model={save_chat_model('base', None)}", "data.train=chats.jsonl", "steps=1"
    assert "has no chat template" in command("train", "recipe.yaml", *settings)[2]
    assert command("train", "recipe.yaml", *settings, "data.chat_template=mine.jinja")[0] == 0
    assert command("export", "run", "export")[0] == 0
    exported = Description.read("export", runs.folder / "export").tokenizer()
    assert exported.apply_chat_template(chat("q")["messages"], tokenize=False) == "<s>#user\nq<end>\n"


def test_the_data_command_shows_counts_drops_and_a_marked_row_without_any_weights(runs, command):
    (save_chat_model(runs.folder / "model") / "model.safetensors").unlink()
    settings = "model=model", MIXED % (".", "."), "data.max_length=40", "data.eval=texts.csv", "data.long_chats=drop"
    code, out, _ = command("data", "recipe.yaml", *settings, "--row", 2)
    assert (code, (runs.folder / "run").exists()) == (0, False)
    for part in (
        "shape messages (19 rows read)",
        "rows 15, which fill",
        "tokens 494, of which 57 are targets",
        "lengths least 25, median 33, 95% 40, most 40",
        "left out 4 longer than data.max_length of 40 (./chats.jsonl, line 14: 41 tokens; ",
        "share 75.0% of the rows",
        "7 long ones were split",
        "eval texts.csv",
        "<s><turn>user\nqq<end>\n<turn>assistant\n⟦aaa<end>⟧\n",
    ):
        assert part in re.sub(" +", " ", out)
    assert "--row must be from 1 to" in command("data", "recipe.yaml", *settings, "--row", 0)[2]
    assert "Rows left out: 4 longer" in command("train", "recipe.yaml", *settings[1:], "steps=1")[1]


def test_text_from_data_stays_text_in_the_terminal(runs, command):
    hostile = "\x1b[2J\x9b\r\u202e[bold]⟦"
    (runs.folder / "a.jsonl").write_text(json.dumps({"text": hostile}))
    assert "\\x1b[2J\\x9b\\r\\u202e[bold]\\u27e6" in command("data", "recipe.yaml", "data.train=a.jsonl")[1]
    (runs.folder / "a.jsonl").write_text(f"{{{json.dumps(hostile)}: 1, {json.dumps(hostile)}: 2}}")
    assert "\\x1b[2J\\x9b\\r\\u202e[bold]" in command("data", "recipe.yaml", "data.train=a.jsonl")[2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train={path: a, wieght: 1}", "source 1: unknown key wieght. Did you mean weight?"),
        ("data.train=[a, {weight: 1}]", "source 2: the key path is required"),
        ("data.train=[a, {path: b, weight: 1}]", "a `weight` for every source or for none"),
        ("data.train=[{path: a, weight: 0}]", "weight: should be greater than 0"),
        ("data.train={path: a, columns: {body: text}}", "body is no field"),
        ("data.train={path: a, encoding: rot13}", "rot13 is no known text encoding"),
        ("data.train={path: a, split: test}", "need `format: datasets`"),
        ("data.train=[]", "at least one source"),
        ("data.train=true", "should be a path, a source or a list of them"),
        ("data.eval={path: a, weight: 2}", "take no `weight`"),
    ],
)
def test_a_bad_source_is_named(runs, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_recipe(runs.recipe, [override])
