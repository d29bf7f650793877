"""`data.bad_rows: skip`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ductile import InputError
from ductile.data.readers.jsonl import read_objects
from tests.data.readers.files import in_blocks, parquet
from tests.data.support import chat, jsonl, shown

A, B = b'{"text": "a"}\n', b'{"text": "b"}\n'
BAD_LINES = [
    b'{"text": "cut off',
    b'{"messages": [',
    b'{"text": "x",',
    b"not JSON at all",
    b'"a string" and more',
    b"[1, 2]",
    b'{"text": "x", "text": "y"}',
    b'{\n  "content": [\n    {"text": "inner"}\n  ],,\n}',
]


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        *(("a.jsonl", A + line + b"\n" + B, "line 2") for line in BAD_LINES),
        ("a.jsonl", A + B + b'{"text": "caf\xc3', "line 3"),
        ("a.jsonl", A + b'{"text": "caf\xe9"}\n' + B, "line 2: it is not UTF-8"),
        ("a.jsonl", A + b"\0\0\0\n" + B, "line 2"),
        ("a.jsonl", A + b'{"text": true}\n' + B, "line 2: `text` must be a string"),
        ("a.jsonl", A + b'{"other": 1}\n' + B, "line 2: a row needs one of"),
        ("a.jsonl", A + b'{"text": "x", "loss_mask": []}\n' + B, "line 2: the key `loss_mask`"),
        ("a.jsonl", A + b'{"input_ids": [999]}\n' + B, "line 2: `input_ids` holds"),
        ("a.jsonl", A + jsonl(chat([{"type": "image"}], "a")).encode() + B, "line 2: message 1"),
        ("a.json", '[{"text": "a"}, 7, {"text": "b"}]', "line 1, row 2"),
        ("a.csv", "id,text\n1,a\n2,x,y\n3,b\n", "line 3: it has 3 cells"),
        ("a.csv", 'id,text\n1,a\n2,"x" y\n3,b\n', "line 3: there is text after"),
        ("a.csv", b"id,text\n1,a\n2,caf\xe9\n3,b\n", "line 3: it is not UTF-8"),
        (
            "a.parquet",
            parquet([{"text": text, "weight": n} for text, n in zip("axb", (1, -1, 1), strict=True)]),
            "row 2",
        ),
    ],
    ids=lambda value: str(value)[14:40],
)
def test_an_unreadable_row_is_refused_or_else_left_out_and_counted(read, name, content, place):
    with pytest.raises(InputError, match=f"{name}, {place}"):
        read(content, name)
    corpus = read(content, name, bad_rows="skip")
    assert shown(corpus) == ["<s>⟦a</s>⟧", "<s>⟦b</s>⟧"]
    (line,) = corpus.summary.drop_lines([name])
    assert line.startswith(f"1 unreadable ({name}, {place}")


@given(st.lists(st.sampled_from([None, *BAD_LINES[:-1]]), max_size=6), st.integers(1, 30))
def test_each_line_is_read_or_counted_wherever_the_blocks_end(lines, size):
    written = [line.decode() if line else json.dumps({"text": number}) for number, line in enumerate([None, *lines])]
    skipped = []
    rows = read_objects("a", in_blocks("\n".join(written), size), lambda place, cause: skipped.append(place))
    assert [row["text"] for _, row in rows] == [n for n, line in enumerate([None, *lines]) if not line]
    assert skipped == [f"line {number}" for number, line in enumerate(lines, 2) if line]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text\na\n"b\nc\nd\n', "a quote is never closed"),
        ("a.csv", "prompt,completion\nq,a\nprompt;completion\nq;a\n", "another table"),
        ("a.json", '[{"text": "a"}, {"text": "b]', "cut off"),
        ("a.jsonl", jsonl({"text": "a"}, {"input_ids": [1] * 513}), "513 tokens"),
        ("a.jsonl", jsonl({"body": "a"}), r"has no rows\. Left out: 1 unreadable .*a row needs one of"),
    ],
)
def test_what_is_not_one_rows_fault_is_still_refused(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name, bad_rows="skip")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (chat("q", "a"), {"template": None}, "the model has no chat template"),
        (chat("q", "a"), {"template": "{{ messages | random }}"}, "draws at random"),
        (chat("q", "a"), {"template_variables": {"tokenize": True}}, "cannot be a template variable"),
        ({"text": "b", "label": 1}, {"classifier": "LlamaForSequenceClassification"}, "is a classifier"),
    ],
)
def test_a_fault_of_the_model_or_the_recipe_does_not_leave_only_the_other_rows(read, row, options, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read(jsonl({"text": "a"}, row), bad_rows="skip", **options)


def test_both_commands_count_them_and_a_resume_takes_the_mended_file(project):
    (project.folder / "rows.jsonl").write_bytes(A + b"{\n" + B)
    assert "left out 1 unreadable (rows.jsonl, line 2: " in project.shown("data.bad_rows=skip")
    assert "Rows left out: 1 unreadable" in project.train("data.bad_rows=skip")
    (project.folder / "rows.jsonl").write_bytes(A + B)
    assert project.job("steps=2").position.step == 1
