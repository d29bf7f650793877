import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ductile
from ductile import InputError
from ductile.data.microbatch import collate
from ductile.data.packing import best_fit, pack
from ductile.data.rows import Row
from ductile.models.build import build_on_meta
from ductile.models.probe import keeps_documents_apart
from tests.data.support import jsonl
from tests.models.architectures import REFUSED, ROWS, stock_model
from tests.models.shrink import tiny_configs
from tests.support import tiny
from tests.support.sharded import whole
from tests.support.toy import assert_close


@given(st.lists(st.integers(1, 20), max_size=30))
def test_each_document_is_packed_once_and_no_two_rows_would_fit_in_one(lengths):
    rows = best_fit(lengths, 20)
    sizes = sorted(sum(lengths[index] for index in row) for row in rows)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(size <= 20 for size in sizes) and (len(sizes) < 2 or sizes[0] + sizes[1] > 20)


@pytest.mark.parametrize(("length", "pool"), [(1, 4096), (1 << 20, 4)])
def test_a_pool_ends_at_4096_documents_or_4_mebitokens(length, pool):
    """Other limits would give other rows, and a saved run could not resume."""
    ids = np.ones(length, np.int32)
    rows = pack([Row(ids, ids, np.ones(length))] * (pool + 2), 1 << 23)
    assert [len(row.documents) for row in rows] == [pool, 2]


def test_fully_labelled_rows_of_5_3_and_1_tokens_have_6_targets_when_packed(read):
    batch = collate(read(jsonl(*({"input_ids": [7] * n} for n in (5, 3, 1))), pack=True).rows)
    assert (batch.positions.tolist(), batch.count, batch.weight) == ([[0, 1, 2, 3, 4, 0, 1, 2, 0]], 6, 6.0)


def packed_gradients(folder, rows):
    """Of all the rows as one microbatch, so some are padded."""
    opened = ductile.open_model(str(folder))
    model = ductile.shard(opened.module, weights=opened.weights, recompute=True)
    window, batch = ductile.Window(model), collate(rows)
    assert batch.positions is not None
    loss = ductile.CausalLoss(model)(batch.input_ids, batch.labels, batch.weights, positions=batch.positions)
    window.backward(loss, count=batch.count, weight=batch.weight)
    mean = window.finish()
    return mean.totals.mean_loss, whole(model, mean.pieces)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 4}),
        ("gemma2", {"sliding_window": 4}),
        ("qwen3_moe", tiny.MIXTURES["qwen3_moe"] | {"num_experts_per_tok": 2}),
    ],
)
def test_packed_gradients_are_the_stock_models_on_one_document_at_a_time(read, tmp_path, kind, settings):
    folder, documents = tiny.save_model(tmp_path, kind, **settings), tiny.random_rows(11)
    rows = read(jsonl(*documents), max_length=40, pack=True).rows
    assert len(rows) == 3
    expected_loss, expected = tiny.gradients(tiny.load_model(folder), documents)
    loss, actual = packed_gradients(folder, rows)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("kind", ["deepseek_v4", "mamba", "lfm2_moe"])
def test_a_model_whose_documents_would_see_each_other_is_found_out(kind):
    assert keeps_documents_apart(build_on_meta(next(tiny_configs(kind))(), torch.float32)) is False


def test_the_loss_refuses_such_a_model(read, tmp_path):
    folder = tiny.save_model(tmp_path, "mamba")
    with pytest.raises(InputError, match="cannot be packed: this mamba model lets one change the next"):
        packed_gradients(folder, read(jsonl(*ROWS), pack=True).rows)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if kind not in REFUSED])
def test_an_architecture_gives_the_same_gradients_packed_or_is_refused(read, kind, tmp_path, record_property):
    _, expected_loss, expected = stock_model(kind, tmp_path)
    try:
        loss, actual = packed_gradients(tmp_path, read(jsonl(*ROWS), pack=True).rows)
    except InputError as error:
        assert "documents cannot be packed" in str(error)
        record_property("refused", str(error))
    else:
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert_close(actual, expected, 1e-4)
