"""Tiny base models with a tokenizer and no chat template, and data that uses three new tokens."""

import random

from tests.data.support import VOCABULARY, chat, tokenizer
from tests.support import tiny

START, END, PAD = range(VOCABULARY, VOCABULARY + 3)
TOKENS = "tokens={add: [<|im_start|>], eos: <|im_end|>, pad: <|pad|>}"
CHATML = "data.chat_template=chatml"
CHATS = [chat("q" * (1 + number % 3), "yes" + "!" * (number % 4)) for number in range(7)]


def save_base(folder, kind="llama", spare=0, tied=True, **settings):
    save = tiny.save_mixture if kind in tiny.MIXTURES else tiny.save_model
    save(folder, kind, vocab_size=VOCABULARY + spare, tie_word_embeddings=tied, **settings)
    tokenizer(None).save_pretrained(folder)
    return folder


def token_rows(count=6):
    draw = random.Random(0)
    words = ([draw.randrange(5, VOCABULARY) for _ in range(draw.randint(2, 9))] for _ in range(count))
    return [{"input_ids": [START, *ids, END, START, ids[0], END]} for ids in words]
