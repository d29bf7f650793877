import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ductile
from ductile import AWQ, InputError, Lora, Piece
from ductile.kernels.nf4 import CODEBOOK, decode_nf4
from ductile.layout.copy import copy_from_whole
from ductile.nn.projection import projections_of
from ductile.nn.quant import nf4
from tests.support import packed
from tests.support.toy import assert_close

bnb = packed.bitsandbytes()


class Stack(ductile.Experts):
    matrices = ("up",)

    def __init__(self, values):
        super().__init__()
        self.up = nn.Parameter(values)


def linear(weight):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = weight
    return nn.Sequential(layer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(512, 1024), (22, 38), (3, 7), (1, 1)])
def test_nf4_words_and_values_are_those_of_bitsandbytes(shape, dtype):
    torch.manual_seed(0)
    weight = torch.randn(shape).to(dtype)
    weight.view(-1)[64:192] = 0
    words, state = bnb.quantize_4bit(weight, quant_type="nf4")
    module = linear(weight)
    ductile.adapt(module, quantize={"0": "nf4"})
    assert torch.equal(module[0].weight_codes.flatten()[: len(words)], words.flatten())
    assert torch.equal(module[0].weight_scales.view(torch.float32).flatten(), state.absmax)
    assert torch.equal(module[0].weight, packed.decode(words, state).to(dtype))
    plain = decode_nf4.plain(module[0].weight_codes, state.absmax[:, None], dtype)
    assert torch.equal(module[0].weight.flatten(), plain.flatten()[: weight.numel()])
    if shape[1] % 64 == 0:
        assert torch.equal(module[0].weight, bnb.dequantize_4bit(words, state))


def test_values_next_to_each_midpoint_get_the_codes_of_bitsandbytes():
    book = torch.tensor(CODEBOOK)
    edges = torch.cat([(book[1:] + book[:-1]) / 2, torch.arange(-32, 33) / 32])
    near = (
        (edges.view(torch.int32)[:, None] + torch.arange(-31, 32).int()).view(torch.float32).nan_to_num().clamp(-1, 1)
    )
    values = F.pad(near, (0, 1), value=1.0).flatten()
    codes = nf4.encode_blocks(values, nf4.block_scales(values, 64), 64)
    assert torch.equal(codes.flatten(), bnb.quantize_4bit(values, quant_type="nf4")[0].flatten())


@settings(max_examples=60)
@given(st.integers(1, 5), st.integers(1, 12), st.integers(1, 23), st.integers(1, 5))
def test_any_cut_of_a_stack_holds_windows_of_the_words_of_the_whole(experts, outputs, inputs, world):
    torch.manual_seed(0)
    values = torch.randn(experts, outputs, inputs)
    words, state = bnb.quantize_4bit(values, quant_type="nf4")
    module = Stack(values.to("meta"))
    fill = ductile.adapt(
        module, quantize={"up": "nf4"}, weights=lambda _, span, out: copy_from_whole(values, span, out)
    )
    held = {}
    for name, shell in module.named_parameters():
        pieces = [Piece(shell.shape, rank, world) for rank in range(world)]
        parts = [torch.empty(len(piece.span), dtype=shell.dtype) for piece in pieces]
        for piece, part in zip(pieces, parts, strict=True):
            fill(name, piece.span, part)
        held[name] = torch.cat(parts).view(shell.shape)
    for expert, expected in enumerate(packed.decode(words, state)):
        own = {name: tensor[expert].clone() for name, tensor in held.items()}
        assert torch.equal(projections_of(module)["up"].matrix(own, torch.float32), expected)
        window = words.flatten()[expert * outputs * inputs // 64 * 32 :][: own["up_codes"].numel()]
        assert torch.equal(own["up_codes"].flatten()[: len(window)], window)


def test_awq_decodes_an_example_that_is_worked_out_from_the_format():
    # Nibbles 0 to 7 hold columns 0, 2, 4, 6, 1, 3, 5, 7. So the first row counts 0 to 7, and the second 8 to 15.
    qweight = torch.tensor([[0x75316420], [0xFDB9ECA8 - 2**32], [0x00010000], [0x00000010]], dtype=torch.int32)
    qzeros = torch.tensor([[0x11111111], [0x20000000]], dtype=torch.int32)
    scales = torch.tensor([[1, 1, 1, 1, 2, 2, 2, 2], [0.5] * 8], dtype=torch.float16)
    module = linear(torch.zeros(8, 4))
    ductile.adapt(module, quantize={"0": AWQ(qweight, qzeros, scales)})
    assert module(torch.eye(4)).tolist() == [
        [-1, 0, 1, 2, 6, 8, 10, 12],
        [7, 8, 9, 10, 22, 24, 26, 28],
        [0, 0.5, 0, 0, 0, 0, 0, -1],
        [0, 0, 0.5, 0, 0, 0, 0, -1],
    ]


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("kind", ["floating", "nf4", "awq"])
def test_outputs_and_gradients_equal_the_formula_with_dropout(kind, rslora):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(24, 40))
    weight, bias = module[0].weight.detach(), module[0].bias.detach()
    quantize = {"floating": None, "nf4": "nf4"}.get(kind)
    if kind == "awq":
        tensors, weight = packed.awq(weight, 12)
        quantize = AWQ(**tensors)
    elif kind == "nf4":
        weight = packed.decode(*bnb.quantize_4bit(weight, quant_type="nf4"))
    ductile.adapt(module, Lora(4, 6.0, 0.25, ["0"], rslora), {"0": quantize})
    x, a, b = torch.randn(2, 5, 24, requires_grad=True), module[0].lora_A, module[0].lora_B
    assert not b.any() and 0.15 < a.abs().max() <= 24**-0.5
    assert [name for name, p in module.named_parameters() if p.requires_grad] == ["0.lora_A", "0.lora_B"]
    b.data.normal_()

    def results(function):
        torch.manual_seed(1)
        out = function(x)
        return dict(enumerate([out, *torch.autograd.grad(out.square().sum(), [x, a, b])]))

    scale = 3.0 if rslora else 1.5
    assert_close(results(module), results(lambda x: x @ weight.T + bias + scale * F.dropout(x, 0.25) @ (b @ a).T), 1e-6)
    assert_close(results(module.eval()), results(lambda x: x @ (weight + scale * b @ a).T + bias), 1e-6)


def test_backward_keeps_no_floating_copy_of_a_packed_weight(monkeypatch):
    module = linear(torch.randn(64, 128))
    ductile.adapt(module, Lora(2, targets=["0"]), {"0": "nf4"})
    decoded, decode = [], decode_nf4

    def noting(*arguments):
        decoded.append(torch.multiprocessing.reductions.StorageWeakRef((out := decode(*arguments)).untyped_storage()))
        return out

    monkeypatch.setattr(nf4, "decode_nf4", noting)
    out = module(torch.randn(3, 128, requires_grad=True))
    assert [storage.expired() for storage in decoded] == [True]
    out.sum().backward()
    assert [storage.expired() for storage in decoded] == [True, True]


WORDS = torch.zeros(24, 1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("weight", "kind", "message"),
    [
        (torch.full((8, 24), torch.nan), "nf4", "0.weight holds an infinity or a NaN"),
        (torch.full((8, 24), -torch.inf), "nf4", "0.weight holds an infinity or a NaN"),
        (torch.ones(8, 24), "gptq", "'gptq' is not supported"),
        (torch.ones(8, 24), AWQ(WORDS, WORDS[:5], torch.ones(5, 8)), "5 AWQ groups do not divide its 24 inputs"),
        (torch.ones(8, 24), AWQ(WORDS, WORDS[:2], torch.ones(3, 8)), r"qzeros must be torch.int32 \(3, 1\)"),
        (torch.ones(8, 24), AWQ(WORDS, WORDS[:3], torch.ones(3, 8) / 0), "0.scales holds an infinity"),
        (torch.ones(7, 24), AWQ(WORDS, WORDS[:3], torch.ones(3, 7)), "8 outputs to a word"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_module_as_it_was(weight, kind, message):
    module = linear(weight)
    with pytest.raises(InputError, match=message):
        ductile.adapt(module, Lora(targets=["0"]), {"0": kind})
    assert [(name, p.requires_grad) for name, p in module.named_parameters()] == [("0.weight", True)]
    assert type(module[0]) is nn.Linear


def test_a_packed_layer_trains_under_autocast():
    module, x = linear(torch.randn(8, 64)), torch.randn(3, 64, requires_grad=True)
    ductile.adapt(module, Lora(2, targets=["0"]), {"0": "nf4"})
    with torch.autocast("cpu", torch.bfloat16):
        out = module(x)
    out.sum().backward()
    assert_close({0: x.grad}, {0: module[0].weight.sum(dim=0).expand(3, -1)}, 1e-2)
