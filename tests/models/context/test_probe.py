"""Which models may run on slices of their rows."""

import pytest
import torch

import ductile
from ductile import InputError
from ductile.models.build import build_on_meta
from ductile.models.context.probe import objection_to_slicing
from tests.models.architectures import KINDS, REFUSED, ROWS, gradients, stock_model
from tests.support import tiny
from tests.support.toy import assert_close

_MIXES, _NOT_PLAIN = "mixes tokens outside its attention", "does not compute plain causal attention"
_LATE_CONVOLUTION = {"num_hidden_layers": 9, "layer_types": ["full_attention"] * 8 + ["conv"], "hidden_size": 40}


@pytest.mark.parametrize(
    ("kind", "settings", "objection"),
    [
        ("lfm2", _LATE_CONVOLUTION, f"{_MIXES}|{_NOT_PLAIN}"),
        ("mamba", {}, _NOT_PLAIN),
        ("bloom", {}, _NOT_PLAIN),  # ALiBi
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}, _MIXES),
        ("llama4_text", {"no_rope_layers": [1, 0], "intermediate_size_mlp": 8, "head_dim": 10}, _MIXES),
        ("opt", {"layerdrop": 0.1, "ffn_dim": 8}, "its layerdrop is not 0"),
    ],
)
def test_a_model_that_needs_its_whole_row_is_refused(kind, settings, objection):
    """BART counts its learned positions itself, and Llama 4 scales its queries by their index, after 8,192 tokens."""
    model = build_on_meta(tiny.config_of(kind, **{"head_dim": None} | settings), torch.float32)
    assert any(part in objection_to_slicing(model) for part in objection.split("|"))


def test_another_attention_implementation_is_named():
    model = build_on_meta(tiny.config_of("llama"), torch.float32)
    assert objection_to_slicing(model) is None
    model.set_attn_implementation("flex_attention")
    assert "is flex_attention, and must be sdpa or eager" in objection_to_slicing(model)


def on_context_ranks(group, folder):
    opened = ductile.open_model(str(folder))
    try:
        model = ductile.shard(opened.module, group, weights=opened.weights, context_degree=2, recompute=True)
    except InputError as error:
        return str(error)
    return gradients(model, ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in REFUSED])
def test_an_architecture_gives_the_stock_gradients_on_slices_or_is_refused(ranks, kind, tmp_path):
    _, expected_loss, expected = stock_model(kind, tmp_path)
    result = ranks.run(2, on_context_ranks, tmp_path)[0]
    if isinstance(result, str):
        assert "the context degree" in result
        pytest.skip(result)
    assert result[0] == pytest.approx(expected_loss, rel=1e-5)
    assert_close(result[1], expected, 1e-4)
