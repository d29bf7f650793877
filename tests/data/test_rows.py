import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ductile import Checkpoint, InputError
from ductile.checkpoint.diff import ABOUT
from ductile.data.microbatch import collate
from ductile.data.order import Order
from tests.data.support import shown
from tests.support.paths import FORMAT_1


def test_a_text_gets_an_end_token_and_is_split_not_cut(read):
    corpus = read('{"text": "abcdefgxy", "weight": 0.5}\n{"text": " "}\n', max_length=8)
    assert shown(corpus) == ["<s>⟦abcdefg⟧x0.5 ", "x⟦y</s>⟧x0.5 "]
    assert (collate(corpus.rows).count, collate(corpus.rows).weight, corpus.summary.splits) == (9, 4.5, 1)
    assert corpus.summary.drops["empty"].examples == [(0, "line 2")]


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
    assert read(saved).summary.fingerprint == read(CLEAN).summary.fingerprint


@pytest.mark.parametrize("edit", [("2]", "3]"), ("2]", '2], "weight": 2'), ("2]", '2], "labels": [1, -100]')])
def test_any_edit_of_the_rows_changes_the_fingerprint(read, edit):
    assert read(CLEAN.replace(*edit)).summary.fingerprint != read(CLEAN).summary.fingerprint


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_ids": [1, 2', "cut off"),
        ("[1]", "one JSON object"),
        ('{"content": "a"}', "needs one of: `input_ids`; `text`; .* This has 'content'"),
        ('{"text": true}', "must be a string"),
        ('{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        ('{"input_ids": [1, 265]}', "token 265, outside the model's vocabulary of 265"),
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
        ('{"text": "a", "Weight": 2, "weight": 3}', "both `Weight` and `weight`"),
        ('{"input_ids": [1, 2], "label": [1, 2]}', "Rename it to `labels`"),
        ('{"text": "a", "labels": [1]}', "goes with `input_ids`"),
        ('{"text": "a", "text": "b"}', "`text` is there twice"),
        ('{"text": "a", "weight": "0,5"}', "decimal point"),
        ('{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "the limit is 100 levels"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_refused_with_its_file_and_line(read, line, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 3: .*{message}"):
        read(b'{"text": "ab"}\n\n' + (line if isinstance(line, bytes) else line.encode()), max_length=8)


scalars = st.none() | st.booleans() | st.integers(-200, 200) | st.floats() | st.text(max_size=3) | st.just(10**400)
keys = st.sampled_from(["text", "input_ids", "labels", "weight", "token_weights", "attention_mask"])


@given(st.binary(max_size=30) | st.dictionaries(keys, scalars | st.lists(scalars, max_size=3)).map(json.dumps))
def test_any_line_is_read_or_refused(read, content):
    with contextlib.suppress(InputError):
        assert collate(read(content).rows).weight >= 0


def test_the_first_release_gave_the_same_fingerprint(read):
    fixture = FORMAT_1
    saved = Checkpoint(fixture / "checkpoint").extra[ABOUT]["data"]
    assert read.path(fixture / "rows.jsonl").summary.fingerprint == saved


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


@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0.1, 1.0, 2.5, 7.0])), min_size=2, max_size=4))
def test_a_mixture_keeps_to_its_weights_and_each_source_finishes_its_rows_before_it_repeats_one(shares):
    sizes, weights = zip(*shares, strict=True)
    order = Order(sum(sizes), 4, 1, 3, True, tuple(shares))
    rows = [order.row_at(position) for position in range(120)]
    for source, (size, weight) in enumerate(shares):
        own = range(sum(sizes[:source]), sum(sizes[: source + 1]))
        for length in (13, 120):
            due = length * weight / sum(weights)
            assert abs(sum(row in own for row in rows[:length]) - due) < len(shares) / 2
        taken = [row for row in rows if row in own]
        assert all(sorted(taken[at : at + size]) == list(own) for at in range(0, len(taken) - size + 1, size))
    # A resume asks for one position, with none before it.
    assert [Order(sum(sizes), 9, 2, 3, True, tuple(shares)).row_at(at) for at in (119, 57)] == [rows[119], rows[57]]


def test_a_seed_gives_the_order_that_the_first_release_gave():
    """A checkpoint holds only a position, so a resumed run relies on the same shuffle in each epoch and each source."""
    one, mixture = Order(6, 1, 1, 3, True), Order(8, 1, 1, 3, True, ((4, 1.0), (4, 1.0)))
    assert [one.row_at(at) for at in range(12)] == [3, 1, 4, 5, 0, 2, 2, 1, 3, 4, 5, 0]
    assert [mixture.row_at(at) for at in range(16)] == [0, 4, 1, 7, 3, 5, 2, 6, 3, 4, 0, 5, 2, 6, 1, 7]
