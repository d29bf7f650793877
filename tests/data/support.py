"""A small tokenizer and chat templates in the manner of the published ones, and reading data as a recipe does."""

import dataclasses
import functools
import itertools
import json

import tokenizers
import transformers

from ductile.cli.data import marked
from ductile.data.cache import open_cache
from ductile.data.corpus import prepare
from ductile.data.encode import Vocabulary
from ductile.data.source import Settings, Source
from tests.support import tiny

SPECIALS = ["<unk>", "<s>", "</s>", "<turn>", "<end>"]
MERGES = [("Ġ", "y"), ("Ġy", "e"), ("Ġye", "s"), ("h", "i")]
VOCABULARY = len(SPECIALS) + 256 + len(MERGES)

TURNS = (
    "{{ bos_token }}{% if tools %}<turn>tools\n{{ tools | tojson }}<end>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}"
    "<end>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


@functools.cache
def tokenizer(template=TURNS):
    """Bytes, and a few merges. It adds a first token, and pads with its end token."""
    pieces = [*SPECIALS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, MERGES))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(SPECIALS)
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends)


def save_chat_model(folder, template=TURNS, **settings):
    tiny.save_model(folder, "llama", vocab_size=VOCABULARY, **settings)
    tokenizer(template).save_pretrained(folder)
    return folder


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def chat(*contents, **more):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": content} for content in contents], **more}


def shown(corpus):
    return [marked(row, tokenizer().decode) for row in corpus.rows]


class Reader:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, content, name="rows.jsonl", **options):
        (path := self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.path(path, **options)

    def path(self, path, template=TURNS, max_length=512, vocabulary=VOCABULARY, **options):
        general = {key.name: options.pop(key.name) for key in dataclasses.fields(Settings) if key.name in options}
        words = Vocabulary(lambda: tokenizer(template), str(template))
        with open_cache(str(self.folder / ".cache")) as cache:
            return prepare([Source(str(path), **options)], Settings(max_length, vocabulary, **general), words, cache)
