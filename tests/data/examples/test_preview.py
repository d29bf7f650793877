"""`ductile data` for each objective."""

import re

PAIRS = [{"prompt": f"Q{n}", "chosen": " long" if n else " a", "rejected": " no", "margin": 2} for n in range(4)]


def test_pairs_show_both_sequences_and_a_bias_in_length(project):
    project.write("rows.jsonl", PAIRS[0] | {"weight": 3}, *PAIRS[1:])
    shown = project.shown("objective=reward")
    assert " rows 4 pairs\n" in shown and "the chosen one is the longer in 75.0% of the pairs" in shown
    assert "Row 1 has 6 and 7 tokens, and the margin 2, and the weight 3." in shown
    assert shown.endswith("-------- chosen\n<s>Q0⟦ a</s>⟧\n-------- rejected\n<s>Q0⟦ no</s>⟧")
    assert "margin" not in project.shown("objective=dpo").partition("Row 1")[2]


def test_classes_are_counted_over_the_rows_that_are_used(project):
    rows = [{"text": f"text {n}", "label": "ham" if n % 4 else "spam"} for n in range(20)]
    project.write("rows.jsonl", *rows, {"text": "x" * 30, "label": "spam"})
    keys = "objective=classify", "data.max_length=20", "data.long_chats=drop"
    shown = project.shown(*keys)
    assert " classes ham: 15 (75.0%), spam: 5 (25.0%)\n" in shown
    assert shown.endswith("Row 1 has 7 tokens, and the label spam:\n<s>text 0")
    train, held = project.shown(*keys, "data.holdout=0.25").split("eval held out of rows.jsonl\n")
    assert " rows 15 labelled" in train and held.startswith(" rows 5 labelled") and "left out" not in held
    assert sum(int(re.search(r"spam: (\d+)", part)[1]) for part in (train, held)) == 5


def test_lists_of_classes_and_numbers_are_summarised(project):
    project.write("rows.jsonl", {"text": "a", "label": [2, 4]}, {"text": "b", "label": [4, 7]})
    shown = project.shown("objective=classify")
    assert "4: 2 (100.0%), 2: 1 (50.0%), 7: 1 (50.0%) (a row may have any" in shown and "the label [2, 4]" in shown
    shown = project.shown("objective={name: regress, labels: [x, z]}")
    assert " labels x: 2 to 4 (mean 3), z: 4 to 7 (mean 5.5)\n" in shown


def test_distillation_shows_its_targets_without_opening_the_teacher(project):
    project.write("rows.jsonl", {"prompt": "Q", "completion": "A"})
    shown = project.shown("objective={name: distill, teacher: ./absent}")
    assert shown.startswith("objective distill: the teacher ./absent") and shown.endswith("<s>Q⟦A</s>⟧")
