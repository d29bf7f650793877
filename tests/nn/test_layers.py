import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ductile
from ductile import Box, Piece, Span
from ductile.kernels.cpu.sdpa import _Replacing, causal_attention
from ductile.nn.loss import Logits, cross_entropy_sum
from tests.support.toy import assert_close, assert_same_bits


def gradients_of(loss, inputs):
    return {"loss": loss.detach(), **dict(zip(inputs, torch.autograd.grad(loss, list(inputs.values())), strict=True))}


@pytest.mark.parametrize("targets", [1, 37, 1100])
@pytest.mark.parametrize("transform", [None, lambda z: torch.tanh(z / 3) * 3])
def test_the_chunked_head_equals_full_logits(targets, transform):
    torch.manual_seed(0)
    inputs = {"hidden": torch.randn(targets, 38), "weight": torch.randn(1009, 38) / 3, "bias": torch.randn(1009)}
    inputs = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    labels, weights = torch.randint(1009, (targets,)), torch.rand(targets)
    logits = F.linear(*(tensor.double() for tensor in inputs.values()))
    expected = (F.cross_entropy(transform(logits) if transform else logits, labels, reduction="none") * weights).sum()
    actual = cross_entropy_sum(Logits(*inputs.values(), transform), labels, weights, scale=4.0)[0]
    assert_close(gradients_of(actual * 3, inputs), gradients_of(expected * 3, inputs), 1e-5)


def test_a_head_with_no_targets_gives_zeros():
    inputs = {"hidden": torch.ones(0, 3, requires_grad=True), "weight": torch.ones(5, 3, requires_grad=True)}
    loss, _ = cross_entropy_sum(Logits(*inputs.values()), torch.zeros(0, dtype=torch.int64), torch.zeros(0))
    assert not any(tensor.any() for tensor in gradients_of(loss, inputs).values())


def heads(length, dtype):
    torch.manual_seed(0)
    shapes = {"query": (2, 6, length, 10), "key": (2, 2, length, 10), "value": (2, 2, length, 6)}
    return {name: torch.randn(shape).to(dtype).requires_grad_() for name, shape in shapes.items()}


@pytest.mark.parametrize("length", [1, 128, 301])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_blocked_attention_equals_torchs(length, dtype, tolerance):
    inputs, mix = heads(length, dtype), torch.randn(2, length, 6, 6)
    wide = (tensor.double() for tensor in inputs.values())
    expected = F.scaled_dot_product_attention(*wide, is_causal=True, scale=0.3, enable_gqa=True).transpose(1, 2)
    actual = causal_attention(*inputs.values(), 0.3)
    assert_close(
        gradients_of((actual * mix).sum(), inputs) | {"loss": actual},
        gradients_of((expected * mix).sum(), inputs) | {"loss": expected},
        tolerance,
    )


@pytest.mark.parametrize(
    "options", [{}, {"attn_mask": torch.ones(9, 9).triu().bool()}, {"is_causal": True, "dropout_p": 0.5}]
)
def test_attention_that_is_not_plainly_causal_is_left_to_torch(options):
    expected = F.scaled_dot_product_attention(*heads(9, torch.bfloat16).values(), enable_gqa=True, **options)
    with _Replacing():
        actual = F.scaled_dot_product_attention(*heads(9, torch.bfloat16).values(), enable_gqa=True, **options)
    assert torch.equal(actual, expected)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3000, 101, padding_idx=2595)  # its zero row crosses the end of a chunk
        self.linear, self.clipped, self.norm = nn.Linear(400, 50), nn.Linear(400, 50), nn.LayerNorm(7)
        self.counting = nn.Parameter(torch.empty(5))

    def reset_parameters(self):
        nn.init.trunc_normal_(self.clipped.weight, std=1.0, a=-0.5, b=0.5)
        self.counting.data.copy_(torch.arange(5.0))


def drawn(seed, world):
    with torch.device("meta"):
        module = Odd()
    fill, weights = ductile.random_weights(module, seed), {}
    for name, parameter in module.named_parameters():
        pieces = [Piece(parameter.shape, rank, world) for rank in range(world)]
        parts = [torch.zeros(piece.slots) for piece in pieces]
        for piece, part in zip(pieces, parts, strict=True):
            fill(name, piece.span, part)
        weights[name] = torch.cat(parts)[: parameter.numel()].view(parameter.shape)
    return weights


def test_random_weights_follow_the_modules_own_initialiser_on_any_rank_count():
    state = torch.get_rng_state()
    weights = drawn(0, 1)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_bits(drawn(0, 7), weights)
    assert not torch.equal(drawn(1, 1)["table.weight"], weights["table.weight"])
    assert weights["table.weight"].std() == pytest.approx(1, abs=0.01)
    assert (weights["table.weight"] == 0).all(dim=1).nonzero().tolist() == [[2595]]
    assert 0.049 < weights["linear.weight"].abs().max() <= 0.05
    assert 0.49 < weights["clipped.weight"].abs().max() <= 0.5
    assert (weights["norm.weight"].tolist(), weights["counting"].tolist()) == ([1] * 7, [0, 1, 2, 3, 4])


def test_a_piece_of_a_huge_parameter_is_drawn_without_the_rest():
    fill = ductile.random_weights(nn.Linear(10**6, 10**6, device="meta"), 0)
    fill("weight", Piece((10**6, 10**6), 77, 10**8).span, out := torch.zeros(10**4))
    assert 0 < out.abs().min() <= out.abs().max() <= 1e-3


def test_a_parameter_that_no_initialiser_writes_is_refused():
    module = nn.ParameterDict({"forgotten": nn.Parameter(torch.empty(3, device="meta"))})
    with pytest.raises(ductile.InputError, match="forgotten has no initial values"):
        ductile.random_weights(module, 0)("forgotten", Span.of(Box.whole((3,))), torch.zeros(3))
