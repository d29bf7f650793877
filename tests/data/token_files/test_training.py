"""Recipes that train on token files."""

from unittest import mock

import numpy as np
import pytest

import ductile
from ductile import InputError
from ductile.data.token_files import corpus, rows
from tests.data.token_files.writers import documents, flat, write_megatron, write_raw
from tests.support import tiny
from tests.support.runs import Runs, assert_same_run, train_here

DOCUMENTS = documents(45)


def test_the_bits_are_those_of_the_same_rows_in_a_json_file(runs):
    tokens = flat(DOCUMENTS)[:209]
    np.save(path := runs.folder / "tokens.npy", tokens)
    tiny.write_rows(runs.data, [{"input_ids": tokens[at : at + 9]} for at in range(0, len(tokens), 9)])
    runs.train("unbroken", 1, "data.shuffle=false")
    runs.train("in place", 2, "data.shuffle=false", f"data.train={path}", "data.max_length=9")
    assert_same_run(runs, "in place")


def test_packed_documents_give_the_loss_and_gradient_of_stock_transformers_on_each_alone(ranks, tmp_path):
    runs = Runs(ranks, tmp_path, model := tiny.save_model(tmp_path / "model", "llama"))
    path = write_megatron(tmp_path / "m", [[document] for document in DOCUMENTS[:5]])
    runs.train("run", 1, f"data={{train: {path}, pack: true}}", "steps=1")
    loss, gradients = tiny.gradients(tiny.load_model(model), [{"input_ids": ids} for ids in DOCUMENTS[:5]])
    norm = sum(float(gradient.square().sum()) for gradient in gradients.values()) ** 0.5
    assert [runs.metrics("run")[0][key] for key in ("loss", "grad_norm")] == pytest.approx([loss, norm], rel=1e-5)


def mixture(runs):
    indexed = write_megatron(runs.folder / "m", [[document] for document in DOCUMENTS])
    raw = write_raw(runs.folder / "raw.bin", flat(documents(9, 1)))
    np.save(held := runs.folder / "held.npy", flat(documents(5, 2)))
    sources = f"{{path: {indexed}, weight: 3}}, {{path: {raw}, dtype: uint16, weight: 2}}"
    sources += f", {{path: {runs.data}, weight: 1}}"
    return f"data={{train: [{sources}], eval: [{held}, {runs.data}], holdout: 5, pack: true, max_length: 14}}"


def test_a_packed_mixture_with_evaluation_has_the_same_bits_on_any_layout(runs):
    data = mixture(runs)
    runs.train("unbroken", 1, data)
    runs.train("moved", 2, data, stop=9)
    runs.train("moved", 3, data)
    assert_same_run(runs, "moved")
    assert runs.metrics("moved")[-1].keys() >= {"eval_loss", "eval_loss/holdout"}


@pytest.mark.slow
def test_the_same_holds_on_gpus(gpu_ranks, tmp_path):
    from tests.gpu.runs import GpuRuns

    model = tiny.save_model(tmp_path / "model", "llama", hidden_size=64, head_dim=16, num_hidden_layers=1)
    runs = GpuRuns(gpu_ranks, tmp_path, model, tiny.random_rows(4))
    keys = mixture(runs), "steps=1", "batch.step_rows=3", "data.eval=null", "data.holdout=null"
    runs.train("unbroken", 1, *keys)
    runs.train("moved", 1, *keys, stop=1)
    runs.train("moved", 2, *keys)
    assert_same_run(runs, "moved")


def train_sampling_little(group, *arguments, **request):
    """Only the first, the middle and the last 8 tokens of a file are checked at the start."""
    with mock.patch.object(corpus, "SAMPLES", 3), mock.patch.object(rows, "_SAMPLE_TOKENS", 8):
        return train_here(group, *arguments, **request)


@pytest.mark.parametrize(("key", "saved_row"), [("train", 6), ("eval", 12)])
def test_a_bad_token_that_no_sample_met_stops_all_ranks_after_a_save_and_can_be_skipped(runs, key, saved_row):
    tokens = flat(DOCUMENTS)[:240]
    tokens[59] = 999  # in the row that the second of two ranks reads after the first step
    np.save(path := runs.folder / "a.npy", np.reshape(tokens, (-1, 8)))

    def train(name, world, *overrides):
        keys = f"output={runs.folder / name}", f"data.{key}={path}", "data.shuffle=false", "logging.eval_every_steps=2"
        keys += ("logging.eval_at_start=false",)
        return runs.ranks.run(world, train_sampling_little, runs.recipe, [*keys, *overrides])

    first, second = train("run", 2)
    assert isinstance(first, InputError) and repr(first) == repr(second)
    assert "a.npy holds the token 999 at position 59, outside the model's vocabulary of 101" in str(first)
    assert ductile.Checkpoint(runs.folder / "run").extra["position"]["row"] == saved_row
    train("run", 3, "data.bad_rows=skip")
    train("unbroken", 1, "data.bad_rows=skip")
    assert_same_run(runs, "run")
    assert key == "eval" or [line["tokens"] for line in runs.metrics("run")] == [42, 35, 42, 42]


def test_sources_without_weights_give_each_row_once_an_epoch_and_folders_are_split_by_name(project):
    write_raw(project.folder / "shards/train.bin", range(3, 23))
    write_raw(project.folder / "shards/val.bin", range(50, 60))
    (project.folder / "shards/meta.json").write_text('{"vocab_size": 265}')
    project.write("rows.jsonl", *({"input_ids": [n, n]} for n in (30, 31, 32)))
    shards = "{path: shards, dtype: uint16}"
    keys = f"data={{train: [rows.jsonl, {shards}], eval: {shards}, max_length: 4}}"
    data = ductile.open_data(project.path, overrides=[keys])
    epochs = [[int(data.microbatch([8 * epoch + at]).input_ids[0, 0]) for at in range(8)] for epoch in range(2)]
    assert [sorted(firsts) for firsts in epochs] == [[3, 7, 11, 15, 19, 30, 31, 32]] * 2 and epochs[0] != epochs[1]
    assert [int(row.input_ids[0]) for row in data.evaluation[""].rows] == [50, 54, 58]
    shown = project.shown(keys)
    assert "raw uint16, in place" in shown and "tokens 20, of which 15 are targets" in shown and "meta.json" in shown


def test_a_resume_takes_the_tokens_in_another_format_and_notices_an_edit(project):
    np.save("a.npy", tokens := flat(DOCUMENTS) * 4)
    assert "3 rows" in project.train("data.train=a.npy", "steps=3", microbatches=1)  # of 512 tokens, as a text has
    write_raw(project.folder / "b.bin", [*tokens[:700], 1, *tokens[701:]])
    with pytest.raises(InputError, match="are not those that the run has used"):
        project.train("data.train={path: b.bin, dtype: uint16}", "steps=3")
    write_raw(project.folder / "b.bin", tokens)
    assert "Finished" in project.train("data.train={path: b.bin, dtype: uint16}", "steps=3")
