import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ductile import InputError
from ductile.data.examples.labels import LabelSurvey, classes_of
from ductile.data.source import Labels, Source
from tests.data.examples.support import FILES, assistant, dropped, read_labelled, user
from tests.data.support import tokenizer


def rows_with(labels):
    return [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("given", "labels", "names", "values"),
    [
        (None, [10, 2, 0], "0 2 10", [[2], [1], [0]]),
        (None, [1.0, 0.0], "0 1", [[1], [0]]),
        (None, ["1.000e+01", "2E+00"], "2 10", [[1], [0]]),
        (None, ["spam", " ham ", "spam"], "ham spam", [[1], [0], [1]]),
        (None, [True, False], "false true", [[1], [0]]),
        ("spam ham", ["ham", "spam"], "spam ham", [[1], [0]]),
        ("low mid high", [2, 0], "low mid high", [[2], [0]]),
        ("true false", [1, 0], "true false", [[0], [1]]),
        ("-1 1", [1, -1], "-1 1", [[1], [0]]),
        (None, [["b", "a"], [], ["c"]], "a b c", [[1, 1, 0], [0, 0, 0], [0, 0, 1]]),
        (None, [[2, 0], [1]], "0 1 2", [[1, 0, 1], [0, 1, 0]]),
        (None, [[0, 0, 1], [1, 1, 0]], "0 1 2", [[0, 0, 1], [1, 1, 0]]),
        (None, [["0", "0", "1"]], "0 1 2", [[0, 0, 1]]),
        ("a b", [[0.0, 1.0], [1.0, 1.0]], "a b", [[0, 1], [1, 1]]),
    ],
)
def test_classes_are_numbers_names_or_lists_in_any_file(read, name, given, labels, names, values):
    found, corpus = read_labelled(read, rows_with(labels), names=given and given.split(), name=name)
    assert found == Labels(tuple(names.split()), isinstance(labels[0], list))
    assert [list(row.values) for row in corpus.rows] == values


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("labels", [[0.5, -3.0, 1e-7], [[1.0, 2.5], [0.0, -1.0]]])
def test_numbers_and_vectors_are_kept_exactly_with_their_weights(read, name, labels):
    rows = rows_with([*labels, None])
    rows[0]["weight"] = 0.25
    found, corpus = read_labelled(read, rows, "numbers", name=name)
    values = [label if isinstance(label, list) else [label] for label in labels]
    assert ([list(row.values) for row in corpus.rows], len(found.names)) == (values, len(values[0]))
    assert ([row.weights[0] for row in corpus.rows[:2]], dropped(corpus)) == ([0.25, 1], {"with no label": 1})


def test_a_row_has_the_tokens_that_inference_gives_it(read):
    chat = [user("Q"), assistant("A")]
    inputs = [{"text": "hi"}, {"prompt": "h", "completion": "i"}, {"input_ids": [1, 9]}, {"messages": chat}]
    inputs += [
        {"messages": chat[:1]},
        {"instruction": "Q", "output": "A"},
        {"prompt": chat[:1], "completion": chat[1:]},
    ]
    _, corpus = read_labelled(read, [row | {"Labels": number} for number, row in enumerate(inputs)])
    text = tokenizer()("hi")["input_ids"]
    whole, question = (tokenizer().apply_chat_template(one)["input_ids"] for one in (chat, chat[:1]))
    assert [row.input_ids.tolist() for row in corpus.rows] == [text, text, [1, 9], whole, question, whole, whole]
    assert corpus.summary.notes == {}


def test_other_columns_can_be_mapped(read):
    rows = [{"Review": "fine", "Stars": 4, "label": "x"}, {"Review": "poor", "Stars": 1, "label": "y"}]
    found, _ = read_labelled(read, rows, name="rows.csv", columns={"text": "Review", "label": "Stars"})
    assert found.names == ("1", "4")


@pytest.mark.parametrize(
    ("kind", "names", "labels", "words"),
    [
        ("classes", None, ["a", "a"], "has only the class 'a'"),
        ("classes", None, [None], "has a label"),
        ("classes", None, ["Spam", "spam"], "which may be one"),
        ("classes", None, ["spam.", "spam"], "which may be one"),
        ("classes", None, ["caf\u00e9", "cafe\u0301"], "which may be one"),
        ("classes", None, ["a", "b", "a; b"], "the class 'a; b', which may be several"),
        ("classes", None, [0, 1, "NA"], "both numbers and names as classes, such as 0 and 'NA'"),
        ("classes", None, ["a", "b", "#N/A"], "line 3: `label` is '#N/A', which often means no label"),
        ("classes", None, [0, 1, -1], "line 3: `label` is '-1', which often means no label"),
        ("classes", None, [0, 0.5], "Numbers are for objective.name: regress"),
        ("classes", None, ["a", {"b": 1}], "line 2: `label` must be a number, a name or a list"),
        ("classes", None, ["a", "['a', 'b']"], "a list as Python prints it"),
        ("classes", None, [[0, 1], [0]], "may be a flag for each class or the numbers of classes"),
        ("classes", None, [[0, 0, 1], [0, 0]], "line 2: `label` has 2 flags, and there are 3 classes"),
        ("classes", ["cat", "dog"], ["cat", "dgo"], "the classes are cat, dog. Did you mean dog?"),
        ("classes", ["cat", "dog"], [2], "`label` is '2', and the classes are"),
        ("classes", ["1", "01"], [1], "two spellings of one number"),
        ("numbers", None, [1, "high"], "Names of classes are for objective.name: classify"),
        ("numbers", None, [1, "1,5"], "a number with a decimal point"),
        ("numbers", None, [1, 1e39], "must be a finite number"),
        ("numbers", None, [[1, 2], [1]], "line 2: `label` has 1 numbers, and needs 2"),
    ],
)
def test_labels_that_are_wrong_or_unclear_are_refused(read, kind, names, labels, words):
    with pytest.raises(InputError, match=re.escape(words)):
        read_labelled(read, rows_with(labels), kind, names)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("row", "objectives"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "dpo or reward"),
        ({"prompt": "a", "completion": "b"}, "causal or distill"),
        ({"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, "causal or distill"),
    ],
)
def test_rows_of_another_kind_name_their_objective(read, name, row, objectives):
    with pytest.raises(InputError, match=f"objective.name: {objectives}"):
        read_labelled(read, [row], name=name)


def test_a_skipped_row_adds_no_class(read):
    found, corpus = read_labelled(read, rows_with([0, -1, 0.5, "nan", 1]), bad_rows="skip")
    assert (found.names, dropped(corpus)) == (("0", "1"), {"unreadable": 3})


def test_a_long_text_is_dropped_or_cut_but_never_split(read):
    rows = [{"text": "short", "label": 0}, {"text": "x" * 30, "label": 1}]
    assert dropped(read_labelled(read, rows, max_length=8)[1]) == {"longer than data.max_length of 8": 1}
    cut = read_labelled(read, rows, max_length=8, long_chats="truncate")[1].rows
    assert [(tokenizer().decode(row.input_ids), row.values) for row in cut] == [
        ("<s>short", (0,)),
        ("<s>xxxxxxx", (1,)),
    ]


items = st.sampled_from([0, 1, 2, 1.0, 0.5, -1, True, False, "1", " 01", "a", "A", "b", "true", "", None, [], {}])


@given(st.lists(items | st.lists(items, max_size=3), max_size=4), st.randoms())
def test_the_classes_depend_on_no_order_and_serve_every_row_or_are_refused(labels, random):
    def found(order):
        survey = LabelSurvey("classes", None)
        try:
            for row in rows_with(order):
                survey.add(row, Source("file", kind="classes"))
            return survey.labels("file")
        except ValueError:
            return None

    classes = found(labels)
    assert classes == found(random.sample(labels, len(labels)))
    for label in (label for label in labels if classes and label not in (None, "")):
        try:
            assert set(classes_of(label, classes)) <= set(range(len(classes.names)))
        except ValueError as error:
            assert "flag" in str(error)
