"""A packed projection with an adapter, as a GPU runs it."""

import pytest
import torch

from ductile.kernels.projection import project
from ductile.nn.projection import Adapter, Projection
from ductile.nn.quant.awq import AwqFormat
from ductile.nn.quant.nf4 import Nf4Format
from tests.support.toy import assert_close


def words_of(projection, device="cpu"):
    """Random codes, with scales near 1 and the offsets that the experts' sizes give."""
    packing, size, words = projection.packing, projection.outputs * projection.inputs, {}
    for part, (shape, dtype) in packing.parts(projection.experts, projection.outputs, projection.inputs).items():
        if part == "scales":
            words[part] = (torch.rand(*shape[:-1], shape[-1] * dtype.itemsize // 4) + 0.5).view(dtype)
        elif part == "offset":
            words[part] = (torch.arange(shape[0], dtype=torch.int32)[:, None] * size % packing.block).view(dtype)
        else:
            words[part] = torch.randint(torch.iinfo(dtype).max, shape, dtype=dtype)
    return {projection.words[part]: tensor.to(device) for part, tensor in words.items()}


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_packed_projection_equals_its_plain_form_and_keeps_no_decoded_matrix(triton_back_end, dropout):
    projection = Projection("weight", 22, 38, torch.float32, packing=Nf4Format(), adapters=(Adapter(3, 6.0, dropout),))
    words, found, kept = words_of(projection, triton_back_end.device), [], []
    given = [torch.randn(shape).to(triton_back_end.device).requires_grad_() for shape in [(9, 38), (3, 38), (22, 3)]]
    for form in (triton_back_end(project), project.plain):
        torch.manual_seed(0)
        weight = projection.bound(words | {"lora_A": given[1], "lora_B": given[2]}, torch.float32, True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            out = form(given[0], weight)
        gradients = torch.autograd.grad(out, given, out.detach().tanh())
        found.append(dict(zip(("out", "rows", "A", "B"), (out.detach(), *gradients), strict=True)))
    assert_close(*found, 1e-5)
    assert max(kept) < 22 * 38


def test_an_adapter_far_smaller_than_its_base_does_not_round_away(triton_back_end):
    torch.manual_seed(0)
    projection, shapes = (
        Projection("weight", 64, 64, torch.bfloat16, adapters=(Adapter(8, 8.0),)),
        [(256, 64), (64, 64), (8, 64), (64, 8)],
    )
    rows, matrix, a, b = (torch.randn(shape).to(triton_back_end.device, torch.bfloat16) for shape in shapes)

    def with_factor(b):
        weight = projection.bound({"weight": matrix, "lora_A": a, "lora_B": b}, torch.bfloat16, True)
        return triton_back_end(project)(rows, weight).double()

    actual, expected = with_factor(b / 8192) - with_factor(b * 0), rows.double() @ a.double().T @ b.double().T / 8192
    assert ((actual * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    "packing",
    [Nf4Format(), Nf4Format(runs=2), Nf4Format(transposed=True, windows=True), AwqFormat(19, "fp32")],
    ids=["NF4", "two runs", "inside blocks", "AWQ"],
)
def test_a_stack_decodes_to_the_bits_of_each_of_its_experts(packing):
    projection = Projection("up", 24, 38, torch.bfloat16, (3,), packing=packing)
    words = words_of(projection)
    alone = [projection.matrix({name: t[expert] for name, t in words.items()}, torch.bfloat16) for expert in range(3)]
    assert torch.equal(projection.matrix(words, torch.bfloat16), torch.stack(alone))
