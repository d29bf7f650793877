import torch
import torch.nn.functional as F

from ductile.kernels.layers import combine, rms_norm, rotate, sum_of_choices, swiglu
from ductile.kernels.loss import cross_entropy
from ductile.kernels.nf4 import CODEBOOK, decode_nf4
from tests.kernels.cases.case import Case, drawn, meta

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCES = {BF16: 8e-3, FP16: 1e-3, FP32: 2e-6}


def norm(shape, offset, dtype):
    return Case(
        f"norm {shape} {offset} {dtype}",
        lambda: [drawn(*shape, dtype=dtype), drawn(shape[-1], dtype=dtype)],
        lambda on, x, weight: on(rms_norm)(x, weight, 0.1, offset),
        lambda x, weight: F.rms_norm(x, x.shape[-1:], weight + (offset or 0), 0.1),
        TOLERANCES[dtype],
    )


def gate(shapes, dtype):
    def reference(*inputs):
        gate, up = inputs if inputs[1:] else inputs[0].chunk(2, dim=-1)
        return gate / (1 + (-gate).exp()) * up

    inputs = lambda: [drawn(*shape, dtype=dtype) for shape in shapes]  # noqa: E731
    return Case(f"swiglu {shapes} {dtype}", inputs, lambda on, *x: on(swiglu)(*x), reference, TOLERANCES[dtype])


def rotary(angle_rows, width, dtype):
    def inputs():
        angles = [drawn(angle_rows, 13, width, dtype=dtype).detach() for _ in range(2)]
        return [drawn(2, 13, 3, width, dtype=dtype), drawn(2, 1, 13, width, dtype=dtype), *angles]

    def reference(query, key, cos, sin):
        signs = torch.tensor([-1.0, 1.0]).repeat_interleave(width // 2)
        heads = query.transpose(1, 2), key
        return [x * cos[:, None] + x.roll(width // 2, dims=3) * signs * sin[:, None] for x in heads]

    def run(on, query, *others):
        return on(rotate)(query.transpose(1, 2), *others)

    return Case(f"rotary {angle_rows} {width} {dtype}", inputs, run, reference, TOLERANCES[dtype])


def combined(shape, dtype, weight_dtype):
    return Case(
        f"combine {shape} {dtype} {weight_dtype}",
        lambda: [drawn(*shape, dtype=dtype), drawn(*shape[:2], dtype=weight_dtype)],
        lambda on, rows, weights: on(combine)(rows, weights, dtype),
        lambda rows, weights: torch.einsum("tcw,tc->tw", rows, weights),
        TOLERANCES[dtype],
    )


def entropy(rows, vocabulary, dtype):
    def inputs():
        logits = (torch.randn(rows, vocabulary) * 3).to(dtype)
        logits[0, : vocabulary - 5] = -torch.inf  # as a model that masks some of its vocabulary gives
        return [logits, torch.randint(vocabulary - 5, vocabulary, (rows,)), torch.rand(rows)]

    def run(on, logits, labels, factors):
        return on(cross_entropy)(logits, labels, None), on(cross_entropy)(logits, labels, factors), logits

    def reference(logits, labels, factors):
        losses = F.cross_entropy(logits, labels, reduction="none")
        return losses, losses, (logits.softmax(dim=1) - F.one_hot(labels, vocabulary)) * factors[:, None]

    return Case(f"cross-entropy {rows} {vocabulary} {dtype}", inputs, run, reference, TOLERANCES[dtype])


def decoded(blocks, block, dtype):
    def reference(codes, scales):
        values = [[CODEBOOK[code] for byte in line for code in divmod(byte, 16)] for line in codes.tolist()]
        return (torch.tensor(values, dtype=torch.float64) * scales).float().to(dtype)

    return Case(
        f"nf4 {blocks} {block} {dtype}",
        lambda: [torch.randint(256, (blocks, block // 2), dtype=torch.uint8), torch.rand(blocks, 1)],
        lambda on, codes, scales: on(decode_nf4)(codes, scales, dtype),
        reference,
        0,
    )


CASES = [
    norm((1, 3), None, BF16),
    norm((2, 75, 38), None, BF16),
    norm((3, 4100), 1.0, FP16),
    norm((70, 64), 0.0, FP32),
    gate([(2, 9, 300), (2, 9, 300)], BF16),
    gate([(131, 44)], BF16),
    gate([(1, 2)], FP32),
    gate([(5, 38), (5, 38)], FP16),
    rotary(1, 10, BF16),
    rotary(2, 128, BF16),
    rotary(2, 6, FP32),
    combined((7, 3, 38), BF16, BF16),
    combined((5, 2, 530), BF16, FP32),
    combined((1, 1, 5), FP32, FP32),
    Case(
        "sum of choices",
        lambda: [drawn(21, 3, 300).detach()],
        lambda on, rows: on(sum_of_choices)(rows),
        lambda rows: rows.sum(dim=1),
        TOLERANCES[BF16],
    ),
    entropy(5, 101, BF16),
    entropy(3, 17001, BF16),
    entropy(3, 38, FP16),
    entropy(2, 8200, FP32),
    decoded(131, 64, BF16),
    decoded(7, 12, FP32),
    decoded(3, 4096, FP16),
]


def backward(outputs):
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])


def layers_of_llama_8b(on, tokens=8192):
    backward(on(rms_norm)(meta(1, tokens, 4096), meta(4096), 1e-5))
    backward(on(swiglu)(meta(1, tokens, 14336), meta(1, tokens, 14336)))
    heads, angles = [meta(1, tokens, n, 128).transpose(1, 2) for n in (32, 8)], meta(1, tokens, 128).detach()
    backward(on(rotate)(*heads, angles, angles))
    labels, factors = meta(4096, dtype=torch.int64), meta(4096, dtype=FP32)
    on(cross_entropy)(meta(4096, 128256), labels, factors)
    on(decode_nf4)(meta(14336 * 64, 32, dtype=torch.uint8), meta(14336 * 64, 1, dtype=FP32), BF16)


def layers_of_qwen3_30b(on, tokens=4096):
    for shape in (1, tokens, 2048), (1, tokens, 32, 128):
        backward(on(rms_norm)(meta(*shape), meta(shape[-1]), 1e-6))
    backward(on(swiglu)(meta(8 * tokens, 1536)))
    backward(on(combine)(meta(tokens, 8, 2048), meta(tokens, 8), BF16))
    on(sum_of_choices)(meta(tokens, 8, 2048))


REAL_SIZES = [layers_of_llama_8b, layers_of_qwen3_30b]
