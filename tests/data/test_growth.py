"""Long rows are tokenised in chunks, to the same tokens; and evaluation reads each row once."""

import functools
import json
import os
import random
import sys
import tracemalloc

import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers

from ductile import InputError
from ductile.data import tokenise
from ductile.data.stored_rows import StoredRows
from tests.data.support import chat, jsonl
from tests.support import tiny
from tests.support.paths import ROOT

SPEECHES = ROOT / "examples/data/speeches-train.jsonl"
PROSE = "\n\n".join(json.loads(line)["text"] for line in SPEECHES.read_text().splitlines())[:9000]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
RUNS = ["a", "ab", "7", "=", " ", "\n", "日本語", "😀", "e\u0301", "<s>", "<pad> "]


@functools.cache
def trained(style):
    """In the manners of GPT-2, Llama 3, Llama 2, Gemma and T5."""
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core = tokenizers.Tokenizer(models.Unigram() if style == "unigram" else models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = {
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=True),
        "regex": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), bytes_only]),
        "unsplit": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        "replaced": None,
        "unigram": pre_tokenizers.Metaspace(),
    }[style]
    core.normalizer = normalizers.Replace(" ", "▁") if style == "replaced" else normalizers.NFC()
    options = {"vocab_size": 400, "special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    trainer = (
        trainers.UnigramTrainer(**options, unk_token="<unk>") if style == "unigram" else trainers.BpeTrainer(**options)
    )
    core.train_from_iterator([*PROSE.split(". "), *[run * 8 for run in RUNS] * 20, *["\n  \n"] * 50], trainer)
    core.add_special_tokens([tokenizers.AddedToken("<pad>", lstrip=True, rstrip=True)])
    around = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    core.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=style == "bytes"), around])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.fixture
def given_at_once(monkeypatch):
    """Makes the chunks short, and gives a list of how much the tokenizer has been given in each call."""
    sizes, encode = [], tokenise._encode

    def counted(tokenizer, texts, *options, **more):
        sizes.append(sum(map(len, texts)))
        return encode(tokenizer, texts, *options, **more)

    for name, value in {"CHUNK_CHARACTERS": 1000, "_OVERLAP": 400, "_encode": counted}.items():
        monkeypatch.setattr(tokenise, name, value)
    return sizes


@pytest.mark.parametrize("style", ["bytes", "regex", "unsplit", "replaced", "unigram"])
def test_a_long_text_gets_the_tokens_and_offsets_that_it_would_whole(style, given_at_once):
    draw = random.Random(0)
    mixed = [
        "".join(draw.choice([*RUNS, PROSE[:70]]) * draw.choice([1, 2, 9, 301]) for _ in range(20)) for _ in range(9)
    ]
    for text in [PROSE, *(run * 3001 for run in RUNS), "a\n" + " " * 2000 + "\nb", *mixed]:
        special = draw.random() < 0.5
        (whole,) = tokenise.tokenise(trained(style), [text], special, True)
        given_at_once.clear()
        assert all(map(np.array_equal, tokenise.tokenise_long(trained(style), text, special, True), whole)), text[:20]
        if text == PROSE or (style != "unigram" and text not in mixed and text[:2] in ("aa", "ab", "77", "==", "日本")):
            assert max(given_at_once) == 1000, text[:20]


LONG = {
    "text": {"text": PROSE},
    "chat": chat(PROSE[:3000], PROSE[:2000], "q", PROSE[:1000]),
    "completion": {"prompt": "<s>" + PROSE[:3000], "completion": PROSE[:2000]},
}


@pytest.mark.parametrize("shape", LONG)
def test_a_long_row_of_any_shape_reaches_the_tokenizer_in_chunks(read, shape, request):
    whole = read(jsonl(LONG[shape]), long_chats="split")
    sizes = request.getfixturevalue("given_at_once")
    assert read(jsonl(LONG[shape]) + "\n", long_chats="split").summary.fingerprint == whole.summary.fingerprint
    assert max(sizes) == 1000


def test_what_has_no_place_to_join_is_refused_at_a_limit(read, given_at_once, monkeypatch):
    monkeypatch.setattr(tokenise, "MAX_CHUNK_CHARACTERS", 4000)
    with pytest.raises(InputError, match="line 1: it is over the limit of 4,000 characters"):
        read(jsonl({"text": "a" + " " * 100_000 + "b"}))
    assert max(given_at_once) == 4000


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [
        lambda text: {"text": text},
        lambda text: chat("q", text),
        lambda text: {"input_ids": [260] * (len(text) // 10), "token_weights": [0.5] * (len(text) // 10)},
    ],
    ids=["text", "chat", "tokens"],
)
def test_pythons_memory_is_a_small_multiple_of_a_long_row(read, row, monkeypatch):
    """Each character is a token here, which is four times as many as usual."""
    monkeypatch.setattr(tokenise, "CHUNK_CHARACTERS", 1 << 13)
    (path := read.folder / "long.jsonl").write_text(jsonl(row(PROSE * 55)))
    read(jsonl(chat("q", "a")))  # for the imports
    tracemalloc.start()
    try:
        read.path(path, max_length=100_000, long_chats="split")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32 * path.stat().st_size


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux gives it")
def test_the_whole_memory_is_a_small_multiple_of_a_long_text(project):
    """Most of it would be the tokenizer's, which Python cannot trace."""
    model = tiny.save_model(project.folder / "model", "llama", vocab_size=512, max_position_embeddings=512)
    core = trained("bytes").backend_tokenizer
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(model)
    command = [sys.executable, "-m", "ductile", "data", str(project.path), f"model={model}"]

    def peak_bytes(copies):
        project.write("rows.jsonl", {"text": PROSE * copies})
        pid = os.posix_spawn(sys.executable, command, os.environ)
        _, status, usage = os.wait4(pid, 0)
        assert status == 0
        return usage.ru_maxrss * 1024

    assert peak_bytes(600) - peak_bytes(60) < 32 * len(PROSE) * 540


def test_evaluation_reads_each_row_once(project, monkeypatch):
    project.write("rows.jsonl", {"input_ids": [5, 6]})
    project.write("held.jsonl", *[{"input_ids": [5, 6, 7]}] * 20)
    found, row_at = [], StoredRows.__getitem__

    def counted(rows, at):
        found.append(row := row_at(rows, at))
        return row

    monkeypatch.setattr(StoredRows, "__getitem__", counted)
    project.train("data.eval=held.jsonl", "batch.micro_rows=3", "logging.eval_at_start=false")
    assert sum(not isinstance(row, list) and len(row) == 3 for row in found) == 20
