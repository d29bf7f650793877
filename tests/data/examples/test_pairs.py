import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ductile import InputError
from ductile.data.examples.pairs import read_pair
from ductile.data.microbatch import collate
from tests.data.examples.support import FILES, assistant, dropped, sides, system, user
from tests.data.support import jsonl, tokenizer

ANSWERS = {"chosen": "good", "rejected": "bad"}
LISTS = {side: [assistant(text)] for side, text in ANSWERS.items()}


def whole(*before):
    return {side: [*before, assistant(text)] for side, text in ANSWERS.items()}


def gpt(text):
    return {"from": "gpt", "value": text}


def rendered(*before):
    """Both chats as transformers renders them, with only the last answer marked."""
    prompt = tokenizer().apply_chat_template(list(before), tokenize=False, add_generation_prompt=True)
    return [f"{prompt}⟦{text}<end>⟧\n" for text in ANSWERS.values()]


@pytest.fixture
def pairs(read):
    return lambda *rows, **options: read(jsonl(*rows), kind="pairs", **options)


HUMAN = {"from": "human", "value": "Q"}
ONE_TURN = {
    "messages": {"prompt": [user("Q")], **LISTS},
    "a string prompt": {"prompt": "Q", **LISTS},
    "string answers": {"prompt": [user("Q")], **ANSWERS},
    "one string answer": {"prompt": "Q", "chosen": LISTS["chosen"], "rejected": "bad"},
    "implicit": whole(user("Q")),
    "implicit, with one string answer": whole(user("Q")) | {"chosen": "good"},
    "a repeated string": {"prompt": "Q", **whole(user("Q"))},
    "a repeated list in another spelling": {"prompt": [HUMAN], **whole(user("Q"))},
    "a copy of the chosen chat": {"prompt": "Q", "messages": [user("Q"), assistant("good")], **whole(user("Q"))},
    "that copy, with string answers": {"messages": [user("Q"), assistant("good")], **ANSWERS},
    "ShareGPT": {"conversations": [HUMAN], "chosen": gpt("good"), "rejected": gpt("bad")},
    "Alpaca": {"instruction": "Q", "input": "", **ANSWERS},
    "other names": {"Question": "Q", "Chosen Response": "good", "rejected_response": "bad"},
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("row", ONE_TURN.values(), ids=ONE_TURN)
def test_each_way_to_write_a_chat_gives_the_same_pair(read, name, row):
    corpus = read(FILES[name]([row]), name, kind="pairs")
    assert (sides(corpus.rows[0]), corpus.summary.notes) == (rendered(user("Q")), {})


EARLIER = [system("S"), user("A"), assistant("B"), user("Q")]


@pytest.mark.parametrize(
    "row",
    [
        whole(*EARLIER),
        {"prompt": EARLIER, **LISTS},
        {"prompt": EARLIER[:3], **whole(user("Q"))},
        {"prompt": EARLIER, **whole(user("Q"))},
        {"prompt": EARLIER, **whole(*EARLIER[1:])},
        {"prompt": EARLIER[1:], **whole(*EARLIER)},
        {"system": "S", **whole(*EARLIER[1:])},
        {"system": "S", "history": [["A", "B"]], "prompt": "Q", "question": "other", **ANSWERS},
        {side: [{**m, "id": side} for m in messages] for side, messages in whole(*EARLIER).items()},
    ],
)
def test_earlier_turns_are_kept_once_and_are_no_targets(pairs, row):
    assert sides(pairs(row).rows[0]) == rendered(*EARLIER)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue", "rejected": " black"},
        {"chosen": "The sky is blue", "rejected": "The sky is black"},
        {"prompt": "", "chosen": "The sky is blue</s>", "rejected": "The sky is black</s>"},
    ],
)
def test_strings_are_joined_as_they_are_and_end_once(pairs, row):
    assert sides(pairs(row).rows[0]) == ["<s>The sky is⟦ blue</s>⟧", "<s>The sky is⟦ black</s>⟧"]


@pytest.mark.parametrize("name", FILES)
def test_tokens_weights_and_margins_reach_the_microbatch(read, name):
    rows = [
        {"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8, 9], "weight": 2.0, "margin": -0.5},
        {"chosen_ids": [5, 6, 7], "rejected_ids": [5, 9]},
    ]
    batch = collate(read(FILES[name](rows), name, kind="pairs").rows[:])
    assert batch.input_ids.tolist() == [[5, 6, 7, 0], [5, 6, 7, 0], [5, 6, 8, 9], [5, 9, 0, 0]]
    assert batch.targets.int().tolist() == [[0, 0, 1, 0], [0, 1, 1, 0], [0, 0, 1, 1], [0, 1, 0, 0]]
    assert (batch.row_weights.tolist(), batch.values.tolist(), batch.weight) == ([2, 1], [[-0.5], [0]], 3)


GOOD = {"prompt": "Q", **ANSWERS}


def test_pairs_that_teach_nothing_are_counted(pairs):
    empty = [GOOD | {"chosen": " "}, GOOD | LISTS | {"rejected": []}, GOOD | LISTS | {"chosen": [assistant("")]}]
    corpus = pairs(GOOD, GOOD | {"rejected": "good"}, *empty, GOOD | {"chosen": None})
    assert (len(corpus.rows), dropped(corpus)) == (
        1,
        {"with two equal answers": 1, "with an empty answer": 3, "empty": 1},
    )


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (ANSWERS, "has no prompt"),
        (LISTS, "has no prompt"),
        ({"prompt": "Question:", "chosen": "Question: a", "rejected": "Question: b"}, "read twice"),
        ({"prompt_ids": [5] * 8, "chosen_ids": [5] * 9, "rejected_ids": [5] * 10}, "read twice"),
        ({"prompt": "Other", **whole(user("Q"))}, "the prompt is not read"),
        ({"prompt": [user("Other")], **whole(user("Q"))}, "the prompt is not read"),
        (whole(user("Q")) | {"chosen": [user("R"), assistant("good")]}, "a prompt of its own"),
        ({"system": "S", "chosen": "a b", "rejected": "a c"}, "`system` is not read"),
        ({"prompt": [user("Q")], "input": "more", **ANSWERS}, "`input` is not read"),
        (GOOD | {"system": "S"}, "some pairs are plain text, and others go through the chat template"),
    ],
)
def test_a_doubtful_pair_is_pointed_out(pairs, row, words):
    summary = pairs(GOOD, row).summary
    assert [line for line in summary.note_lines(["file"]) if words in line and line.endswith("(file, line 2)")]


def test_mapping_the_prompt_to_the_instruction_makes_a_chat(pairs):
    assert sides(pairs(GOOD, columns={"instruction": "prompt"}).rows[0]) == rendered(user("Q"))


TOKENS = {"prompt_ids": [5], "chosen_ids": [6, 0], "rejected_ids": [7, 8]}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"query": "Q", **ANSWERS}, "`query` would be ignored. Set the source's `columns` to `{prompt: query}`"),
        ({"query": "Q", **LISTS}, "`query` would be ignored"),
        ({"prompt": [user("Q"), assistant("A")], **ANSWERS}, "its prompt ends with an answer"),
        (whole(user("Q")) | {"chosen": LISTS["chosen"]}, "a whole conversation, and the other only an answer"),
        (GOOD | {"chosen": [assistant("a", weight=2)]}, "a pair has one `weight`"),
        (GOOD | {"rejected": [assistant("a"), {"role": "judge"}]}, "`rejected`, message 2: the role 'judge'"),
        (GOOD | {"chosen": True}, "`chosen` must be a string"),
        (GOOD | {"chosen": str(LISTS["chosen"])}, "a list as Python prints it"),
        (GOOD | {"margin": "wide"}, "`margin` must be a number"),
        (GOOD | {"weight": -1}, "`weight` must be finite and not negative"),
        (TOKENS | {"chosen_ids": []}, "`chosen_ids` is empty"),
        (TOKENS | {"rejected_ids": [999]}, "outside the model's vocabulary"),
        (TOKENS | {"chosen_attention_mask": [1, 0]}, "marks padding"),
        ({"text": "a"}, "for objective.name: causal or distill"),
        ({"text": "a", "label": 1}, "for objective.name: classify or regress"),
    ],
)
def test_a_bad_pair_is_refused_with_its_line_or_skipped(pairs, row, words):
    with pytest.raises(InputError, match=f"line 2: .*{re.escape(words)}"):
        pairs(GOOD, row)
    assert dropped(pairs(GOOD, row, bad_rows="skip")) == {"unreadable": 1}


def test_the_length_limit_is_for_each_sequence(pairs):
    fits, long = GOOD | {"chosen": "x" * 7, "rejected": "z" * 7}, GOOD | {"chosen": "x" * 20}
    only_its_prompt, only_its_end = GOOD | {"prompt": "Q" * 20}, GOOD | {"chosen": "x" * 20, "rejected": "x" * 21}
    rows, reason = (fits, long, only_its_prompt, only_its_end), "longer than data.max_length of 10"
    assert dropped(pairs(*rows, max_length=10)) == {reason: 3}
    cut = pairs(*rows, max_length=10, long_chats="truncate")
    assert (dropped(cut), cut.summary.truncated.count) == ({reason: 2}, 1)
    assert sides(cut.rows[1]) == ["<s>Q⟦xxxxxxxx⟧", "<s>Q⟦bad</s>⟧"]
    with pytest.raises(InputError, match=r"line 2: the row has 23 tokens, and data\.max_length is 10"):
        pairs(*rows, max_length=10, long_chats="refuse")


texts = st.text("ab \n", max_size=6)


@given(texts, texts, texts)
def test_an_implicit_prompt_loses_no_text_and_splits_no_word(start, first, second):
    row = {"chosen": start + first, "rejected": start + second}
    prompt, *answers = read_pair(row, row, lambda note: None)
    assert [prompt + answer for answer in answers] == [*row.values()]
    for answer, text in zip(answers, row.values(), strict=True):
        assert bool(answer.strip()) == bool(text.strip())
        assert not prompt or prompt[-1].isspace() or answer[0].isspace()


messages = st.lists(
    st.builds(lambda make, text: make(text), st.sampled_from([user, assistant, system]), texts), max_size=3
)
values = st.none() | st.integers(-1, 3) | texts | messages | st.lists(st.integers(-1, 9), max_size=2)
context = dict.fromkeys(["prompt", "messages", "system", "input", "history", "margin", "prompt_ids"], values)


@settings(max_examples=120)
@given(st.fixed_dictionaries(dict.fromkeys(ANSWERS, texts | messages), optional=context))
def test_any_row_is_a_pair_with_two_different_answers_or_is_counted(read, row):
    corpus = read(jsonl(GOOD, row), kind="pairs", bad_rows="skip")
    assert len(corpus.rows) + sum(dropped(corpus).values()) == 2
    chosen, rejected = sides(corpus.rows[-1])
    assert chosen != rejected and "⟦" in chosen and "⟦" in rejected
