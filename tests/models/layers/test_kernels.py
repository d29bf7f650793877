"""Which of a model's modules our kernels stand in for."""

import copy
import inspect

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from ductile.kernels.cpu.native import library
from ductile.models.build import build_on_meta
from ductile.models.layers import replace
from tests.support import tiny
from tests.support.toy import assert_close, assert_same_bits

on_cpu_kernels = pytest.mark.skipif(not library.available(), reason="the kernels need AVX-512 bf16 and a compiler")


def use_cpu_kernels(model):
    replace.use_our_kernels(model, torch.device("cpu"), torch.bfloat16, exact=True)


def replaced(kind, **settings):
    """On a GPU, whatever this host's CPU is."""
    model = build_on_meta(tiny.config_of(kind, **settings), torch.bfloat16)
    replace._replace_layers(model, torch.device("cuda"))
    layer = model.model.layers[0]
    found = {
        "norm": "forward" in vars(layer.post_attention_layernorm),
        "gate": getattr(inspect.unwrap(layer.mlp.forward), "func", None) is replace._feed_forward
        or "_apply_gate" in vars(getattr(layer.mlp, "experts", layer)),
        "rotary": replace._with_our_rotary(type(layer.self_attn).forward),
    }
    return {name for name, ours in found.items() if ours}


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("llama", {}, {"norm", "gate", "rotary"}),
        ("qwen3_moe", tiny.MIXTURES["qwen3_moe"], {"norm", "gate", "rotary"}),
        ("llama", {"hidden_act": "gelu"}, {"norm", "rotary"}),
        ("gemma", {}, {"norm", "rotary"}),
        ("gpt_oss", tiny.MIXTURES["gpt_oss"], {"norm"}),  # a clamped gate, and angles of half the width
        ("helium", {}, {"norm", "gate"}),  # neighbours rotate together
    ],
)
def test_only_what_computes_the_same_is_replaced(kind, settings, expected):
    assert replaced(kind, **settings) == expected


@pytest.mark.parametrize(("kind", "offset"), [("llama", None), ("helium", 0.0), ("gemma", 1.0)])
def test_a_norms_way_of_rounding_and_its_offset_are_found(kind, offset):
    assert replace._norm_offsets(build_on_meta(tiny.config_of(kind), torch.bfloat16).model.norm) == [offset]


@pytest.mark.parametrize(
    "change", [lambda x: x.clamp(max=500), lambda x: nn.functional.dropout(x, 1e-9), lambda x: x / 2 + x.detach() / 2]
)
def test_a_feed_forward_that_differs_a_little_keeps_its_own_code(change):
    class Changed(modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * change(self.up_proj(x)))

    assert not replace._is_swiglu(Changed(tiny.config_of("llama")))


def test_a_feed_forward_with_state_of_its_own_keeps_its_own_code():
    module = modeling_llama.LlamaMLP(tiny.config_of("llama"))
    assert replace._is_swiglu(module)
    module.register_buffer("scale", torch.ones(()))
    assert not replace._is_swiglu(module)


@on_cpu_kernels
def test_a_repeated_tokens_gradients_are_not_rounded_away():
    table, leaf = nn.Embedding(5, 4), torch.ones(5, 4, dtype=torch.bfloat16, requires_grad=True)
    table._parameters["weight"] = weight = leaf * 1
    (gradient,) = torch.autograd.grad(replace._look_up(table, torch.full((2, 512), 3)).sum(), weight)
    assert gradient.to_dense()[3].tolist() == [1024.0] * 4


@on_cpu_kernels
@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.up_proj"])
def test_a_hook_on_a_layer_that_is_computed_with_others_still_runs(name):
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(tiny.config_of("llama"), dtype=torch.bfloat16)
    use_cpu_kernels(ours := copy.deepcopy(stock))
    for model in (stock, ours):
        model.model.layers[0].get_submodule(name).register_forward_pre_hook(lambda _, inputs: inputs[0] * 3)
    rows = tiny.random_rows(4)
    assert_close(tiny.gradients(ours, rows)[1], tiny.gradients(stock, rows)[1], 0.03)


@on_cpu_kernels
def test_hooks_that_only_watch_change_no_bit():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny.config_of("llama"), dtype=torch.bfloat16)
    use_cpu_kernels(model)
    expected = tiny.gradients(model, rows := tiny.random_rows(2))[1]
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: None)
        module.register_forward_hook(lambda *_: None)
    assert_same_bits(tiny.gradients(model, rows)[1], expected)


@on_cpu_kernels
def test_keys_of_another_input_are_not_taken_from_the_queries_product():
    class Attention(nn.Module):
        def forward(self, x, other):
            return torch.cat([self.q_proj(x), self.k_proj(other), self.v_proj(x.mul_(2))])

    stock = Attention()
    for name in ("q_proj", "k_proj", "v_proj"):
        stock.add_module(name, nn.Linear(8, 8, dtype=torch.bfloat16))
    use_cpu_kernels(ours := nn.ModuleList([copy.deepcopy(stock)]))
    inputs = torch.randn(2, 5, 8).bfloat16()
    torch.testing.assert_close(ours[0](*map(torch.clone, inputs)), stock(*map(torch.clone, inputs)))


@on_cpu_kernels
def test_a_model_gives_the_same_gradients_and_transformers_is_untouched():
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(tiny.config_of("qwen3"), dtype=torch.bfloat16)
    names = dict(vars(transformers.models.qwen3.modeling_qwen3))
    use_cpu_kernels(ours := copy.deepcopy(stock))
    rows = tiny.random_rows(4)
    assert_close(tiny.gradients(ours, rows)[1], tiny.gradients(stock, rows)[1], 0.03)
    assert vars(transformers.models.qwen3.modeling_qwen3) == names
