"""Rows that could be read in more than one way."""

import json

import pytest

from ductile import InputError
from tests.data.readers.files import table
from tests.data.support import chat, jsonl, shown


def calling(**call):
    return {"messages": [*chat("q")["messages"], {"role": "assistant", "tool_calls": [{"name": "f", **call}]}]}


@pytest.mark.parametrize("key", ["args", "input"])
def test_a_calls_arguments_are_never_lost(read, key):
    assert shown(read(jsonl(calling(**{key: {"x": 1}})))) == shown(read(jsonl(calling(arguments={"x": 1}))))
    with pytest.raises(InputError, match="no `arguments`, but 'kwargs'"):
        read(jsonl(calling(kwargs={"x": 1})))


def test_cells_that_hold_messages_are_a_chat(read):
    cells = [json.dumps([message]) for message in chat("q", "a")["messages"]]
    assert shown(read(table([["prompt", "completion"], cells]), "rows.csv")) == shown(read(jsonl(chat("q", "a"))))


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": None, "question": "q", "output": "", "response": "a"},
        {"messages": None, "conversations": chat("q", "a")["messages"]},
        {"text": "", **chat("q", "a")},
        {"messages": [*chat("q", "a")["messages"], {"role": "assistant", "content": ""}]},
    ],
)
def test_what_is_empty_hides_nothing_and_is_not_learned(read, row):
    assert shown(read(jsonl(row))) == shown(read(jsonl(chat("q", "a"))))


def test_a_known_column_that_the_shape_does_not_read_is_noted(read):
    corpus = read(jsonl({"system": "s", "prompt": "q", "completion": "a"}))
    assert [*corpus.summary.notes] == ["`system` is not read in a row of the shape prompt_completion"]


def test_a_row_or_a_title_is_not_taken_for_the_header(read):
    with pytest.raises(InputError, match="line 2: it may be the header, or a row below one"):
        read("id,type,body\n1,text,Hello\n2,text,Bye\n", "rows.csv")
    assert shown(read("Text\nprompt,completion\nq,a\n", "rows.csv")) == ["<s>q⟦a</s>⟧"]


def test_a_text_with_its_own_first_token_has_it_once(read):
    assert shown(read(jsonl({"text": "<s>abc"}))) == shown(read(jsonl({"text": "abc"})))
