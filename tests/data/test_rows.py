import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ductile import InputError
from ductile.data.order import Order, collate
from ductile.data.rows import read_rows


class Letters:
    eos_token_id = 2

    def __call__(self, texts, **_):
        return {"input_ids": [[ord(letter) % 90 + 10 for letter in text] for text in texts]}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"

    def read(content, max_length=8):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(path, max_length, 101, Letters)

    return read


def test_a_text_gets_an_end_token_and_is_split_not_cut(read):
    rows = read('{"text": "abcdefghij", "weight": 0.5}\n{"text": " "}\n')
    assert [row.input_ids.tolist() for row in rows.rows] == [list(range(17, 25)), [25, 26, 2]]
    assert (collate(rows.rows).count, collate(rows.rows).weight, rows.empty_lines) == (9, 4.5, [2])


def test_fully_labelled_rows_of_5_3_and_1_tokens_have_6_targets(read):
    batch = collate(read("".join(json.dumps({"input_ids": [7] * n}) + "\n" for n in (5, 3, 1))).rows)
    assert (batch.input_ids.shape, batch.count, batch.weight) == ((3, 5), 6, 6.0)


def test_tokenised_rows_are_taken_as_they_are(read):
    rows = read(
        '{"input_ids": [1, 2, 3], "weight": 0}\n'
        '{"input_ids": [1, 2, 3, 4], "labels": [5, -100, 6, 7], "token_weights": [9, 9, 0.25, 0.5], "weight": null}\n'
    ).rows
    assert [(collate([row]).count, collate([row]).weight) for row in rows] == [(2, 0.0), (2, 0.75)]


CLEAN = '{"text": "a\u2028b\x85c"}\n{"input_ids": [1, 2]}\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n \n"),
        CLEAN[:-1],
    ],
)
def test_the_way_a_file_was_saved_does_not_change_its_rows(read, saved):
    assert read(saved).fingerprint == read(CLEAN).fingerprint


@pytest.mark.parametrize("edit", [("2]", "3]"), ("2]", '2], "weight": 2'), ("2]", '2], "labels": [1, -100]')])
def test_any_edit_of_the_rows_changes_the_fingerprint(read, edit):
    assert read(CLEAN.replace(*edit)).fingerprint != read(CLEAN).fingerprint


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_ids": [1, 2', "cut off"),
        ("[1]", "one JSON object"),
        ('{"content": "a"}', "needs `text` or `input_ids`, and this has 'content'"),
        ('{"text": 5}', "must be a string"),
        ('{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        ('{"input_ids": [1, 101]}', "token 101, outside the model's vocabulary of 101"),
        ('{"input_ids": [1, -100]}', "token -100"),
        ('{"input_ids": [1, 2.0]}', "integers"),
        ('{"input_ids": []}', "empty"),
        ('{"input_ids": [1, 1, 1, 1, 1, 1, 1, 1, 1]}', "9 tokens, and data.max_length is 8"),
        ('{"input_ids": [1, 2], "labels": [1]}', "as long as"),
        ('{"input_ids": [1, 2], "weight": -1}', "not negative"),
        ('{"input_ids": [1, 2], "weight": NaN}', "finite"),
        ('{"input_ids": [1, 2], "weight": 1, "token_weights": [1, 1]}', "not both"),
        ('{"input_ids": [1, 0], "attention_mask": [1, 0]}', "padding"),
        ('{"input_ids": [1, 2], "loss_mask": [0, 1]}', "Rename it to `token_weights`"),
        ('{"text": "a", "Weight": 2}', "Rename it to `weight`"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_refused_with_its_file_and_line(read, line, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 3: .*{message}"):
        read(b'{"text": "ab"}\n\n' + (line if isinstance(line, bytes) else line.encode()))


scalars = st.none() | st.booleans() | st.integers(-200, 200) | st.floats() | st.text(max_size=3) | st.just(10**400)
keys = st.sampled_from(["text", "input_ids", "labels", "weight", "token_weights", "attention_mask"])


@given(st.binary(max_size=30) | st.dictionaries(keys, scalars | st.lists(scalars, max_size=3)).map(json.dumps))
def test_any_line_is_read_or_refused(read, content):
    with contextlib.suppress(InputError):
        assert collate(read(content).rows).weight >= 0


def windows(order, count):
    position, found = 0, []
    for _ in range(count):
        microbatches = order.rest_of_window(position)
        found.append([[order.row_at(at) for at in microbatch] for microbatch in microbatches])
        position = microbatches[-1].stop
    return found


def test_11_rows_at_8_a_step_are_two_steps_of_8_and_3():
    order = Order(11, 8, 3, 0, shuffle=False)
    assert order.steps_an_epoch == 2
    assert windows(order, 3) == [[[0, 1, 2], [3, 4, 5], [6, 7]], [[8, 9, 10]], [[0, 1, 2], [3, 4, 5], [6, 7]]]


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 4), st.integers(0, 2**61))
def test_each_epoch_has_each_row_once_and_any_microbatch_can_be_resumed_from(rows, step_rows, micro_rows, seed):
    order = Order(rows, step_rows, micro_rows, seed, shuffle=True)
    seen = [row for window in windows(order, 2 * order.steps_an_epoch) for microbatch in window for row in microbatch]
    assert sorted(seen[:rows]) == sorted(seen[rows:]) == list(range(rows))
    assert rows < 12 or seen[:rows] != seen[rows:]
    first = order.rest_of_window(rows)
    assert all(order.rest_of_window(microbatch.start) == first[index:] for index, microbatch in enumerate(first))
