"""Which gate a kernel may use in place of a model's own code."""

import importlib

import pytest
import torch
import transformers

from ductile.kernels.experts import Gate
from ductile.models.layers.replace import _gate_of


@pytest.mark.parametrize(
    ("kind", "name", "settings", "expected"),
    [
        ("qwen3_moe", "Qwen3MoeExperts", {}, Gate()),
        ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "gelu_pytorch_tanh"}, Gate("gelu_tanh")),
        ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "gelu"}, None),
        ("gpt_oss", "GptOssExperts", {}, Gate("silu", "interleaved", 1.702, 7.0, offset=1.0)),
        ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 3.0}, Gate(limit=3.0)),
        ("nemotron_h", "NemotronHExperts", {}, Gate("relu_squared", None)),
    ],
)
def test_a_gate_is_recognised_by_its_values(kind, name, settings, expected):
    experts = getattr(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), name)
    with torch.device("meta"):
        module = experts(transformers.AutoConfig.for_model(kind, **settings))
    assert _gate_of(module) == expected
