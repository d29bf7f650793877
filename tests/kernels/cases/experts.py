"""Routing, projections with adapters, and the experts at real sizes. `test_experts.py` checks the experts' values."""

import torch

from ductile.kernels.experts import ExpertGroups, ExpertStack, Gate, experts_kernel
from ductile.kernels.projection import Factors, Weight, project
from ductile.kernels.routing import count_values, sort_choices
from ductile.kernels.state import IntegerSums
from tests.kernels.cases.case import Case, drawn, meta


def sorted_by_python(chosen, experts=7):
    keys = [key if 0 <= key < experts else experts for key in chosen.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    rows = sorted(range(len(keys)), key=order.__getitem__)
    starts = [sum(key < expert for key in keys) for expert in range(experts + 1)]
    return [torch.tensor(values) for values in (starts, order, [place // chosen.shape[1] for place in order], rows)]


def adapted(back_end, rows, matrix, bias, a, b, half_a, half_b):
    adapters = [Factors(a, b, 1.5), Factors(half_a, half_b, 0.5, outputs=slice(1, None, 2))]
    return back_end(project)(rows, Weight(22, 38, [matrix], lambda: matrix, bias=bias, adapters=adapters))


def adapted_by_hand(rows, matrix, bias, a, b, half_a, half_b):
    odd = torch.stack([torch.zeros_like(half_b), half_b], dim=1).flatten(0, 1)
    return rows @ (matrix + 1.5 * b @ a + 0.5 * odd @ half_a).T + bias


CASES = [
    Case(
        "sort_choices",
        lambda: [torch.tensor([-(2**40), 0, 2, 3, 6, 7, 2**32 + 2])[torch.randint(7, (3, 901))].T],
        lambda back_end, chosen: back_end(sort_choices)(chosen, 7),
        sorted_by_python,
        0,
    ),
    Case(
        "count_values",
        lambda: [torch.randint(5, (300,), dtype=torch.int32) * 2],
        lambda back_end, values: (count_values if back_end.name == "cpu" else count_values.plain)(values, 8),
        lambda values: torch.tensor([values.tolist().count(value) for value in range(8)]),
        0,
    ),
    Case(
        "project",
        lambda: [drawn(*shape) for shape in [(9, 38), (22, 38), (22,), (3, 38), (22, 3), (2, 38), (11, 2)]],
        adapted,
        adapted_by_hand,
        0.01,
    ),
]


def run_experts(back_end, experts, width, inner, gate, *, modes, transposed=False, bias=False, rank=0, dropout=0.0):
    """4,096 tokens with 8 choices each. A mode is a number of sources, and whether gradients are added, or "fixed"."""

    def weight(outputs, inputs):
        values = meta(experts, *((inputs, outputs) if transposed else (outputs, inputs))).detach()
        adapters = [Factors(meta(experts, rank, inputs), meta(experts, outputs, rank), 2.0, dropout)] if rank else []
        matrix = values.mT if transposed else values
        biases = meta(experts, outputs) if bias else None
        trained.extend([adapters[0].a, adapters[0].b] if rank else [values, biases][: 1 + bias])
        return Weight(outputs, inputs, [values], lambda: matrix, transposed, biases, adapters)

    trained, index = [], meta(32768, dtype=torch.int64)
    stack = ExpertStack(weight(2 * inner, width), gate, weight(width, inner), torch.bfloat16)
    for sources, adding in modes:
        kernel, starts = back_end(experts_kernel)(stack), meta(experts * sources + 1, dtype=torch.int64)
        results = kernel.forward(meta(4096, width), ExpertGroups(starts, sources, index, index, lambda: index))
        gradients = {t: torch.empty_like(t, dtype=torch.float32 if adding else None) for t in trained}
        if adding == "fixed":
            gradients = {t: IntegerSums(g.long(), 2.0**30, meta(9, dtype=torch.int32), 3) for t, g in gradients.items()}
        kernel.backward(results, gradients, adding=bool(adding), idle=())


def experts_of_qwen3_30b(back_end):
    back_end(sort_choices)(meta(4096, 8, dtype=torch.int64), 128)
    run_experts(back_end, 128, 2048, 768, Gate(), modes=[(1, True), (1, False), (8, True)])


def experts_into_integers(back_end):
    run_experts(back_end, 128, 2048, 768, Gate(), modes=[(8, "fixed")], bias=True)


def experts_with_adapters(back_end):
    run_experts(back_end, 128, 2048, 768, Gate(), modes=[(8, True)], rank=16, dropout=0.05)


def experts_of_gpt_oss_20b(back_end):
    gate = Gate(halves="interleaved", alpha=1.702, limit=7.0, offset=1.0)
    run_experts(back_end, 32, 2880, 2880, gate, modes=[(8, True)], transposed=True, bias=True)


REAL_SIZES = [experts_of_qwen3_30b, experts_into_integers, experts_with_adapters, experts_of_gpt_oss_20b]
