"""Which models may run on slices of their rows."""

import pytest
import torch

import ductile
from ductile.models.build import build_on_meta
from ductile.models.context.probe import objection_to_slicing
from tests.models.architectures import ROWS, gradients, stock_model
from tests.support import tiny
from tests.support.toy import assert_close

_MIXES, _NOT_PLAIN = "mixes tokens outside its attention", "does not compute plain causal attention"
_LATE_CONVOLUTION = {"num_hidden_layers": 9, "layer_types": ["full_attention"] * 8 + ["conv"], "hidden_size": 40}


@pytest.mark.parametrize(
    ("kind", "settings", "objection"),
    [
        ("lfm2", _LATE_CONVOLUTION, _MIXES),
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
    assert objection in objection_to_slicing(model)


def test_another_attention_implementation_is_named():
    model = build_on_meta(tiny.config_of("llama"), torch.float32)
    assert objection_to_slicing(model) is None
    model.set_attn_implementation("flex_attention")
    assert "is flex_attention, and must be sdpa or eager" in objection_to_slicing(model)


def on_context_ranks(group, folder):
    opened = ductile.open_model(str(folder))
    model = ductile.shard(opened.module, group, weights=opened.weights, context_degree=2, recompute=True)
    return gradients(model, ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4", "gptj", "mistral3", "ministral3", "phimoe", "qwen3_vl"])
def test_an_unusual_architecture_gives_the_stock_gradients_on_slices(ranks, kind, tmp_path):
    _, expected_loss, expected = stock_model(kind, tmp_path)
    result = ranks.run(2, on_context_ranks, tmp_path)[0]
    assert result[0] == pytest.approx(expected_loss, rel=1e-5)
    assert_close(result[1], expected, 1e-4)
