import torch

from ductile.kernels.matmul import batched_matmul, normalise_batch
from tests.kernels.cases.case import Case, meta


def drawn(dtype, *shapes):
    return lambda: [torch.randn(shape).to(dtype) for shape in shapes]


def normalised(back_end, matrices):
    matrices[1] = 0
    back_end(normalise_batch)(matrices, 1e-7)
    return matrices


CASES = [
    Case(
        "batched_matmul",
        drawn(torch.bfloat16, (2, 70, 131), (2, 70, 9), (2, 131, 9)),
        lambda back_end, a, b, added: back_end(batched_matmul)(a.mT, b, added, beta=3.0, alpha=-0.5),
        lambda a, b, added: 3 * added - 0.5 * a.mT @ b,
        1e-2,
    ),
    Case(
        "batched_matmul that is symmetric",
        drawn(torch.float32, (2, 67, 19)),
        lambda back_end, x: back_end(batched_matmul)(x, x.mT, None, beta=0, symmetric=True),
        lambda x: x @ x.mT,
        1e-5,
    ),
    Case(
        "normalise_batch",
        drawn(torch.float32, (3, 131, 257)),
        normalised,
        lambda x: x / x.norm(dim=(1, 2), keepdim=True) * torch.tensor([1, 0, 1]).view(3, 1, 1),
        1e-5,
    ),
]


def matmuls_of_muon(back_end):
    multiply = back_end(batched_matmul)
    wide, tall, gram = (meta(32, *shape).detach() for shape in [(768, 2048), (2048, 768), (768, 768)])
    back_end(normalise_batch)(wide, 1e-7)
    multiply(wide, wide.mT, None, beta=0, symmetric=True)
    multiply(tall.mT, tall, None, beta=0, symmetric=True)
    multiply(gram, gram, gram, beta=-4.775, alpha=2.0315, symmetric=True)
    multiply(gram, wide, wide, beta=3.4445)
    multiply(tall, gram.mT, tall, beta=3.4445)


REAL_SIZES = [matmuls_of_muon]
