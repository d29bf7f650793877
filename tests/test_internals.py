"""Each private name of torch and transformers still does what Ductile relies on."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import masking_utils
from transformers.models.llama import modeling_llama

import ductile
from ductile import internals

SOURCE = Path(ductile.__file__).parent
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}
# Those of the standard library and of fsspec.
NOT_TORCHS = {"_exit", "_current_frames", "_replace", "_asdict", "_make", "_strip_protocol"}


def private(name):
    return bool(re.fullmatch("_[A-Za-z]\\w*", name))


def test_no_other_module_uses_a_private_name_of_another_library():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py") if path.name != "internals.py"}
    kinds = ast.FunctionDef, ast.ClassDef, ast.Name, ast.Attribute, ast.ImportFrom
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree) if isinstance(node, kinds)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {node.id for _, node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [(path, node) for path, node in nodes if isinstance(node, ast.Attribute) and private(node.attr)]
    ours |= {node.attr for _, node in attributes if ast.unparse(node.value) in ("self", "cls")}
    ours -= {"_parameters", "_buffers", "_modules"}
    found = [
        f"{path.relative_to(SOURCE)}: {ast.unparse(node)}"
        for path, node in attributes
        if node.attr not in ours | NOT_TORCHS and ast.unparse(node.value) != "self"
    ]
    found += [
        f"{path.relative_to(SOURCE)}: {ast.unparse(node)}"
        for path, node in nodes
        if isinstance(node, ast.ImportFrom)
        and not node.module.startswith("ductile")
        and any(map(private, [*node.module.split("."), *(alias.name for alias in node.names)]))
    ]
    assert found == []


def test_every_internal_is_tested_here():
    names = [
        name for name in vars(internals) if getattr(getattr(internals, name), "__module__", "") == internals.__name__
    ]
    assert len(names) > 20
    assert [
        name for name in names if not private(name) and f"internals.{name}(" not in Path(__file__).read_text()
    ] == []


def test_own_parameters_is_the_table_that_attributes_are_read_from():
    module, plain = nn.Linear(2, 2), torch.ones(2, 2)
    internals.own_parameters(module)["weight"] = plain
    assert module.weight is plain
    internals.swap_parameters(module, {"other": plain})
    assert module.other is plain and not hasattr(module, "bias")


def test_own_buffers_is_the_table_that_attributes_are_read_from():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    internals.own_buffers(module)["saved"] = other = torch.zeros(1)
    assert module.saved is other
    assert internals.is_persistent(module, "saved") and not internals.is_persistent(module, "unsaved")


def test_own_children_has_a_shared_child_under_each_name():
    child = nn.ReLU()
    module = nn.Sequential(child, child)
    assert internals.own_children(module) == {"0": child, "1": child}
    internals.own_children(module).update(dict.fromkeys("01", nn.Identity()))
    assert module(torch.tensor(-1.0)) == -1


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_has_hooks_sees_each_kind_of_hook(kind, everywhere):
    module = nn.ReLU()
    register = (
        getattr(nn.modules.module, f"register_module_{kind}") if everywhere else getattr(module, f"register_{kind}")
    )
    with register(lambda *_: None):
        assert internals.has_hooks(module)
    assert not internals.has_hooks(module)


def test_has_pre_hook_finds_that_very_hook():
    module = nn.ReLU()
    module.register_forward_pre_hook(print)
    assert internals.has_pre_hook(module, print) and not internals.has_pre_hook(module, repr)


def test_parameter_reset_finds_the_public_and_the_private_method():
    for module, name in (nn.Linear(2, 2), "weight"), (nn.MultiheadAttention(2, 1), "in_proj_weight"):
        nn.init.zeros_(getattr(module, name))
        internals.parameter_reset(module)()
        assert getattr(module, name).any()
    assert internals.parameter_reset(nn.ReLU()) is None


def test_write_count_rises_with_a_write_through_a_view():
    tensor = torch.zeros(4)
    before = internals.write_count(tensor)
    tensor[1:].add_(1)
    assert internals.write_count(tensor) > before


def test_has_gradient_hooks_sees_a_hook():
    tensor = torch.zeros(1, requires_grad=True)
    assert not internals.has_gradient_hooks(tensor)
    tensor.register_hook(print)
    assert internals.has_gradient_hooks(tensor)


def test_as_plain_tensors_bypasses_a_subclass():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise AssertionError("the subclass was asked")

    tensor = torch.ones(2).as_subclass(Refusing)
    with internals.as_plain_tensors():
        assert tensor.sum().item() == 2


def test_a_function_mode_can_be_found_and_suspended():
    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    calls = []
    assert internals.only_function_mode() is None
    with Noting() as mode:
        assert internals.only_function_mode() is mode
        with internals.without_function_mode():
            torch.ones(1)
        torch.zeros(1)
    assert calls == [torch.zeros]


def test_a_dispatch_mode_sees_operators():
    class Noting(internals.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    calls, tensor = [], torch.ones(2)
    with Noting():
        tensor.normal_()
    assert calls == ["normal_"]


def test_the_tree_functions_reach_into_nested_containers():
    tree = {"a": [1, "x"], "b": (2,)}
    assert internals.tree_leaves(tree) == [1, "x", 2]
    assert internals.tree_map_only(int, lambda n: -n, tree) == {"a": [-1, "x"], "b": (-2,)}
    assert internals.tree_any_only(int, lambda n: n == 2, tree)


def test_zero_all_and_copy_all_change_every_tensor():
    tensors = [torch.ones(2), torch.ones(3, dtype=torch.bfloat16)]
    internals.copy_all(tensors, [torch.full((2,), 2.0), torch.full((3,), 3.0)])
    assert [tensor.tolist() for tensor in tensors] == [[2, 2], [3, 3, 3]]
    internals.zero_all(tensors)
    assert [tensor.tolist() for tensor in tensors] == [[0, 0], [0, 0, 0]]


def test_chunk_and_concatenate_pads_with_zeros():
    out = torch.full((2, 3), 9.0)
    internals.chunk_and_concatenate([torch.tensor([1.0, 2, 3]), torch.tensor([4.0, 5])], 2, out)
    assert out.tolist() == [[1, 2, 4], [3, 0, 5]]


def test_writes_in_place_tells_an_in_place_operator():
    assert internals.writes_in_place(torch.ops.aten.add_.Tensor)
    assert not internals.writes_in_place(torch.ops.aten.add.Tensor)


def test_softmax_backward_is_autograds():
    scores, gradient = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    probabilities = scores.softmax(-1)
    expected = torch.autograd.grad(probabilities, scores, gradient)[0]
    assert torch.equal(internals.softmax_backward(gradient, probabilities.detach()), expected)


def test_causal_cudnn_attention_takes_our_arguments():
    query = torch.empty(2, 4, 16, 8, device="meta", dtype=torch.bfloat16)
    assert internals.causal_cudnn_attention(query, query, query, True, 0.5).shape == query.shape


def test_the_cpus_features_are_booleans():
    found = internals.cpu_has_avx512_bf16(), internals.cpu_has_amx(), internals.onednn_has("bf16")
    assert {*map(type, found), type(internals.onednn_has("fp16"))} == {bool}


def backend_names(group):
    return {backend.name() for backend in internals.backends_of(dist.group.WORLD)}


def test_backends_of_lists_a_real_groups_backend(ranks):
    assert ranks.run(2, backend_names) == [{"gloo"}] * 2


def test_a_config_notes_where_it_was_loaded_from(tmp_path):
    transformers.LlamaConfig(**SIZES).save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).to_dict()[internals.SAVED_FROM] == str(tmp_path)


def test_a_model_is_built_in_the_given_dtype_and_initialised_by_its_own_rule():
    config = transformers.LlamaConfig(**SIZES)
    model = internals.model_from_config(transformers.LlamaForCausalLM, config, dtype=torch.bfloat16)
    assert model.lm_head.weight.dtype == torch.bfloat16
    layer = nn.Linear(64, 64)
    internals.initialise(model, layer)
    assert layer.weight.std().item() == pytest.approx(config.initializer_range, rel=0.1) and not layer.bias.any()


def test_kept_in_fp32_names_a_routers_selection_bias():
    config = transformers.DeepseekV3Config(num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.DeepseekV3ForCausalLM(config)
    assert any("e_score_correction_bias" in pattern for pattern in internals.kept_in_fp32(model, torch.bfloat16))


def test_the_attention_implementation_is_set_for_one_config_alone():
    config = transformers.Gemma3Config(attn_implementation="sdpa")
    internals.set_attention_implementation(config, "eager")
    assert [internals.attention_implementation(part) for part in (config, config.text_config)] == ["eager", "sdpa"]


def test_an_attention_modules_eager_function_is_found():
    attention = modeling_llama.LlamaAttention(transformers.LlamaConfig(**SIZES), 0)
    assert internals.eager_attention_of(attention) is modeling_llama.eager_attention_forward


def test_a_copy_of_an_attentions_forward_calls_another_rotary_function_and_the_original_does_not():
    attention = modeling_llama.LlamaAttention(transformers.LlamaConfig(**SIZES, attn_implementation="eager"), 0)
    theirs, calls = internals.rotary_of(type(attention).forward), []
    assert theirs is modeling_llama.apply_rotary_pos_emb, "RoPE is applied in a new way, so our kernel is not used"
    assert internals.rotary_of(modeling_llama.LlamaMLP.forward) is None
    forward = internals.with_rotary(type(attention).forward, lambda *args: calls.append(args) or theirs(*args))
    assert forward, "attention has a decorator that cannot be copied, so our RoPE kernel is not used"
    hidden, angles = torch.randn(1, 3, 8), tuple(torch.randn(2, 1, 3, 4))
    assert torch.equal(forward(attention, hidden, angles, None)[0], attention(hidden, angles, None)[0])
    assert [[tensor.shape for tensor in args] for args in calls] == [[(1, 2, 3, 4)] * 2 + [(1, 3, 4)] * 2]


def test_the_window_or_chunk_of_a_mask_function_is_found():
    def settings(function):
        return internals.causal_mask_settings(masking_utils, function)

    assert settings(masking_utils.causal_mask_function) == {}
    assert settings(masking_utils.sliding_window_causal_mask_function(5))["sliding_window"] == 5
    assert settings(masking_utils.chunked_causal_mask_function(7, torch.zeros(1)))["chunk_size"] == 7
    assert settings(masking_utils.bidirectional_mask_function) is None
    assert settings(masking_utils.and_masks(masking_utils.sliding_window_overlay(5), lambda *_: True)) is None


def test_fused_experts_have_a_gate_that_can_be_replaced():
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
    experts = transformers.MixtralForCausalLM(config).model.layers[0].mlp.experts
    gate_up = torch.randn(3, 12)
    expected = nn.functional.silu(gate_up[:, :6]) * gate_up[:, 6:]
    assert torch.equal(internals.gate_of(experts)(gate_up), expected)
    internals.set_gate(experts, torch.neg)
    assert internals.gate_of(experts) is torch.neg and torch.equal(internals.stock_gate(experts, gate_up), expected)


class Seeing(internals.TorchDispatchMode):
    def __init__(self, see):
        super().__init__()
        self.see, self.seen = see, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(self.see(operator, args, kwargs or {}, out := operator(*args, **(kwargs or {}))))
        return out


def test_a_versioned_alias_that_a_dispatch_mode_makes_counts_the_writes_to_its_tensor():
    square = torch.ones(2, 2)
    with Seeing(lambda operator, args, kwargs, out: internals.versioned_alias(out)) as mode:
        tensor = square @ square
    before = internals.write_count(mode.seen[0])
    tensor.add_(1)
    assert internals.write_count(mode.seen[0]) > before


def test_written_by_names_the_tensors_that_an_operator_changes():
    first, second = torch.ones(2), torch.ones(2)
    with Seeing(lambda operator, args, kwargs, out: [*map(id, internals.written_by(operator, args, kwargs))]) as mode:
        first.add_(second)
        torch.mul(first, first, out=second)
        internals.zero_all([first, second])
        first.add(second)
    assert mode.seen == [[id(first)], [id(second)], [id(first), id(second)], []]
    assert internals.written_by(torch.ops.c10d.allreduce_.default, ([first], None), {})[0] is first


def test_functions_behind_a_tensor_are_found_back_to_a_node_number():
    class Same(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x.clone())

    first = internals.next_node_number()
    early = Same.apply(torch.ones(2, requires_grad=True))
    second = internals.next_node_number()
    tensors = [torch.ones(2), early.sin() * early]
    assert internals.functions_behind(tensors, first) == {Same}
    assert internals.functions_behind(tensors, second) == set()
    assert [node.name() for node in internals.nodes_behind([early]) if hasattr(node, "variable")] == [
        "torch::autograd::AccumulateGrad"
    ]
