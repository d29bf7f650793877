"""`max_length: auto`, and what happens to rows that are still too long."""

import shutil
from pathlib import Path

import pytest

from ductile import InputError
from ductile.planning.layouts import plan
from tests.data.support import chat, jsonl, save_chat_model, shown
from tests.support.paths import FORMAT_1

AROUND = 22  # the tokens of a chat besides its question and its answer


def of_length(tokens):
    """All but 22 of them are targets."""
    return chat("q", "a" * (tokens - AROUND - 1))


def lengths(rows):
    return [len(row) for row in rows.rows]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([of_length(30)], 512),
        ([{"text": "a" * 3000}], 512),
        ([of_length(30), of_length(700), {"text": "a" * 3000}], 700),
        ([{"input_ids": [5] * 600}], 600),
        ([{"prompt": "p" * 600, "completion": "c"}], 603),
        ([of_length(30), chat("q" * 800)], 512),  # which has nothing to learn
        ([of_length(1001), *[of_length(900)] * 11], 1000),
    ],
)
@pytest.mark.parametrize("pack", ["false", "true"])
def test_auto_holds_the_longest_row_that_cannot_be_split(project, monkeypatch, rows, expected, pack):
    monkeypatch.setattr("ductile.training.inputs.datasets.require_packable", lambda module: None)
    project.write("rows.jsonl", *rows, of_length(40))
    job = project.job(f"data.pack={pack}")
    assert job.recipe.data.max_length == expected
    assert job.train.fingerprint == project.job(f"data.pack={pack}", f"data.max_length={expected}").train.fingerprint


def test_auto_is_one_length_for_a_mixture_and_at_most_a_short_context(project, chat_model):
    project.write("chats.jsonl", of_length(700))
    project.write("rows.jsonl", {"text": "a" * 998})
    job = project.job("data.train=[{path: chats.jsonl, weight: 1}, {path: rows.jsonl, weight: 1}]")
    assert lengths(job.train) == [700, 700, 300]
    assert "data.max_length is 700, for the longest row that cannot be split." in job.notices
    assert project.job(f"model={chat_model}").recipe.data.max_length == 64
    project.write("rows.jsonl", {"input_ids": [5] * 100})
    job = project.job(f"model={chat_model}")
    assert job.recipe.data.max_length == 100 and "longer than the model's context of 64" in job.notices[0]
    project.write("rows.jsonl", {"input_ids": [5] * 1001})
    with pytest.raises(InputError, match=r"1001 tokens, and data\.max_length is 1000, the model's context"):
        project.job()


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({}, 64),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}, 256),
    ],
)
def test_rows_longer_than_the_context_get_a_line(project, settings, context):
    project.write("rows.jsonl", {"text": "a" * 298})
    model = f"model={save_chat_model('model', **settings)}"
    line = f"rows.jsonl has rows of up to 300 tokens, longer than the model's context of {context}."
    assert line in " ".join(project.job(model, "data.max_length=400").notices)
    assert line in project.shown(model, "data.max_length=400")
    assert "context" not in " ".join(project.job(model).notices)


def test_long_evaluation_rows_are_kept_and_change_nothing_in_training(project):
    project.write("rows.jsonl", {"text": "a" * 1000})
    project.write("held.jsonl", of_length(800), of_length(30))
    job = project.job("data.eval=held.jsonl")
    assert (lengths(job.evaluation[""]), job.train.fingerprint) == ([800, 30], project.job().train.fingerprint)
    project.train("data.eval=held.jsonl")
    assert project.job("data.eval=held.jsonl", "steps=2").evaluation[""].fingerprint == job.evaluation[""].fingerprint


def test_the_length_is_settled_at_the_first_start_and_kept(project):
    project.write("rows.jsonl", *[of_length(600)] * 20)
    project.train("data.cache=cache")
    assert project.saved()["recipe"]["data"]["max_length"] == 600
    assert "max_length: 600" in Path("run/recipe.resolved.yaml").read_text()
    project.train("data.cache=cache", "steps=2")
    assert len(list(Path("cache").glob("*/rows.bin"))) == 1

    project.write("rows.jsonl", *[of_length(600)] * 20, of_length(700))
    assert project.job("steps=3").recipe.data.max_length == plan(project.recipe(), 1, None, None)["max_length"] == 600
    assert "max_length 600 (auto)" in project.shown() and "1 longer than data.max_length of 600" in project.shown()
    second_stage = "output=second", "checkpoint.resume_from=run", "steps=3"
    assert project.job(*second_stage).recipe.data.max_length == 600  # at which it has the rows that the first had

    project.write("rows.jsonl", of_length(600), of_length(700))
    assert project.job(*second_stage, accept_changes=True).recipe.data.max_length == 700
    with pytest.raises(InputError, match=r"would cost 54\.0% of the targets"):
        project.job("steps=3", accept_changes=True)


def test_a_run_that_began_at_512_goes_on_at_512_however_much_that_drops(project):
    project.write("rows.jsonl", of_length(30), of_length(700))
    evaluated = "data.eval=rows.jsonl"
    project.train("data.max_length=512", "data.long_chats=drop", evaluated)  # the former defaults
    job = project.job("steps=2", evaluated)
    assert (job.recipe.data.max_length, lengths(job.train), lengths(job.evaluation[""])) == (512, [30], [30])


def test_a_stored_run_of_the_first_release_keeps_its_length(project):
    shutil.copytree(FORMAT_1, project.folder, dirs_exist_ok=True)
    job = project.job("output=new", "checkpoint.resume_from=checkpoint")
    assert job.recipe.data.max_length == 512 and not any("Accepted" in line for line in job.notices)


def test_losing_more_than_a_tenth_of_the_targets_is_refused_unless_the_recipe_chooses(project):
    project.write("rows.jsonl", of_length(1022), *[of_length(922)] * 10)
    assert "1,000 targets are lost, 10.0% of those in rows.jsonl" in " ".join(project.job().notices)
    project.write("rows.jsonl", of_length(1022), *[of_length(922)] * 9)
    refusal = r"of 1,000, the model's context, would cost 11\.0% of the targets.*1,022 tokens.*truncate.*split.*drop"
    with pytest.raises(InputError, match=refusal):
        project.job()
    for policy, rows in (("drop", 9), ("truncate", 10), ("split", 11)):
        assert len(project.job(f"data.long_chats={policy}").train.rows) == rows
    project.write("short.jsonl", of_length(30))
    with pytest.raises(InputError, match=refusal):
        project.job("data.train=short.jsonl", "data.eval=rows.jsonl")
    with pytest.raises(InputError, match=r"100% of the targets.*truncate"):
        project.job("data.max_length=100")


def test_truncate_keeps_the_beginning_and_adds_no_end_token(read):
    rows = [{"prompt": "pp", "completion": "abcdefgx"}, {"prompt": "p" * 9, "completion": "a"}]
    corpus = read(jsonl(*rows), max_length=8, long_chats="truncate")
    assert shown(corpus) == ["<s>pp⟦abcde⟧"]
    assert (corpus.summary.truncated.count, corpus.summary.lost_targets) == (1, 4 + 2)
    assert [*corpus.summary.drop_lines(["a"])] == ["1 longer than data.max_length of 8 (a, line 2: 12 tokens)"]


def test_a_plan_follows_the_data_and_says_when_it_has_none(project):
    absent = plan(project.recipe(), 1, None, None)
    assert (absent["max_length"], absent["assumed"]) == (512, "the data file rows.jsonl does not exist")
    project.write("rows.jsonl", of_length(900))
    assert plan(project.recipe(), 1, None, None) == plan(project.recipe("data.max_length=900"), 1, None, None)
