"""Every causal language model of transformers and every multimodal wrapper, shrunk, against the stock model."""

import math

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ductile
from ductile import InputError
from ductile.models.limits import position_limit
from ductile.models.probe import is_causal
from tests.models.architectures import KINDS, REFUSED, ROWS, gradients, stock_model
from tests.models.shrink import POSITIONS
from tests.support import tiny
from tests.support.published import COMPANIONS, add_files, assert_is_the_source, load_published
from tests.support.sharded import whole
from tests.support.toy import assert_close

pytestmark = pytest.mark.slow

# The first is longer than the shrunken windows, and than what a sparse attention's indexer keeps.
LONG_ROWS = [{"input_ids": [3 + 7 * place for place in range(17)] + [*range(4, 96, 4)]}, ROWS[1]]


def stock_bf16_gradients(folder):
    try:
        return tiny.gradients(tiny.load_model(folder, torch.bfloat16).train(), ROWS)[1]
    except RuntimeError:
        return None


def are_close(actual, expected, tolerance):
    try:
        assert_close(actual, expected, tolerance)
    except AssertionError:
        return False
    return True


def sharded(folder, dtype=torch.float32, **options):
    opened = ductile.open_model(str(folder), dtype, **options)
    return opened, ductile.shard(opened.module, weights=opened.weights, storage_dtype=torch.float32, recompute=True)


@pytest.mark.parametrize("kind", KINDS)
def test_an_architecture_trains_as_the_stock_model_does_and_comes_back_whole_or_is_refused(kind, tmp_path):
    folder = tmp_path / "model"
    stock, expected_loss, expected = stock_model(kind, folder)
    if kind in REFUSED:
        with pytest.raises(InputError, match=REFUSED[kind]):
            gradients(sharded(folder)[1], ROWS)
        return

    opened, model = sharded(add_files(folder, COMPANIONS))
    at_rate_0 = ductile.Optimizer(model, ductile.AdamW(lr=0.0))
    assert is_causal(opened.module) is True
    for microbatches in ([ROWS[:1], ROWS[1:]], [ROWS]):
        loss, actual = gradients(model, *microbatches, optimizer=at_rate_0)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert_close(actual, expected, 1e-4)

    ductile.save(tmp_path / "saved", model, attachments=opened.files)
    exported = ductile.export(tmp_path / "saved", tmp_path / "exported")
    assert_is_the_source(exported, folder)
    with torch.no_grad():
        assert tiny.mean_loss(load_published(exported).train(), ROWS).item() == pytest.approx(expected_loss, rel=1e-5)

    if in_bf16 := stock_bf16_gradients(folder):
        loss, actual = gradients(sharded(folder, torch.bfloat16)[1], ROWS)
        assert loss == pytest.approx(expected_loss, rel=2e-2)
        assert all(gradient.isfinite().all() for gradient in actual.values())
        # Some tiny models are so sensitive to rounding that transformers' own bf16 gradients are far from fp32.
        if are_close(in_bf16, expected, 0.1):
            routed = any("expert" in name for name in expected)  # Rounding may send one token to another expert.
            assert_close(actual, expected, 0.5 if routed else 0.15)

    drawn = sharded(folder, random_seed=0)[1]
    assert all(weight.isfinite().all() for weight in whole(drawn).values())
    # transformers leaves a hash router's table zero, and Ductile must not.
    filled = {name: buffer.any() or name.endswith("tid2eid") for name, buffer in stock.named_buffers()}
    assert [name for name, buffer in drawn.module.named_buffers() if buffer.any() != filled[name]] == []
    assert ductile.muon_roles(opened.module).keys() & expected.keys()

    # The longest row and the highest token that the command lets through.
    limit = position_limit(opened.module) or math.inf
    ids = torch.full((1, min(limit, POSITIONS + 8)), 5)
    ids[0, 0] = opened.module.config.get_text_config().vocab_size - 1
    with torch.no_grad():
        assert stock(input_ids=ids, use_cache=False).logits.shape[-1] > ids[0, 0]


def on_tensor_ranks(group, folder, dtype):
    opened = ductile.open_model(str(folder))
    options = {"compute_dtype": dtype, "tensor_degree": 2, "recompute": True}
    model = ductile.shard(opened.module, group, weights=opened.weights, **options)
    return gradients(model, LONG_ROWS[:1], LONG_ROWS[1:])


@pytest.mark.parametrize(
    "kind",
    [
        kind
        for kind in (
            *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            "mistral3",
            "mistral4",
            "kimi_k25",
            "minimax_m3_vl",
            "qwen3_vl",
        )
        if kind not in REFUSED
    ],
)
def test_an_architecture_gives_the_stock_gradients_on_tensor_ranks(ranks, kind, tmp_path):
    stock, expected_loss, expected = stock_model(kind, tmp_path, (False, True), LONG_ROWS)
    # On these rows, a tiny Gemma 4's own gradients in fp32 are over 1e-4 from those in fp64.
    if dtype := torch.float64 if kind.startswith("gemma4") else None:
        expected_loss, expected = tiny.gradients(stock.to(dtype), LONG_ROWS)
    result = ranks.run(2, on_tensor_ranks, tmp_path, dtype)[0]
    assert result[0] == pytest.approx(expected_loss, rel=1e-5)
    assert_close(result[1], expected, 1e-4)
