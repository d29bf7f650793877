"""The matmul limit: the time that a job's necessary matmuls take by themselves, with all ranks busy at once."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import ductile
from benchmarks.harness.devices import now
from benchmarks.harness.processes import on_ranks, serve
from benchmarks.harness.work import Work, prompt_length
from ductile.files.dtypes import PRECISIONS
from ductile.kernels.cpu.native import matmul as native

_NEWTON_SCHULZ_STEPS = 5
_TRIES, _TRY_SECONDS = 3, 0.02


class Matmul(NamedTuple):
    """`batch` matmuls of [m, k] by [k, n]. `transposed` names the operand that is transposed in memory."""

    m: int
    k: int
    n: int
    transposed: str = ""
    batch: int = 1

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n


def step_matmuls(work: Work, config: Any) -> Counter[Matmul]:
    """Count the forward and backward matmuls of one step, in which each row is a microbatch."""
    width, length, heads = config.hidden_size, work.length, config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or width // heads
    queries, keys = heads * head_width, config.num_key_value_heads * head_width
    trained = not work.lora_rank

    layer = Counter([*_linear(length, width, queries + 2 * keys, trained), *_linear(length, queries, width, trained)])
    adapted = [(length, width, outputs, 1) for outputs in (queries, keys, keys)] + [(length, queries, width, 1)]
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", 0)
    inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
    rows, batch = (round(length * config.num_experts_per_tok / experts), experts) if experts else (length, 1)
    for inputs, outputs in ((width, 2 * inner), (inner, width)):
        layer.update(_linear(rows, inputs, outputs, trained, batch))
        if experts:
            adapted.append((rows, inputs, outputs, batch))
    if experts:
        layer.update(_linear(length, width, experts, trained))
    if rank := work.lora_rank:
        for rows, inputs, outputs, batch in adapted:
            layer.update([*_linear(rows, inputs, rank, True, batch), *_linear(rows, rank, outputs, True, batch)])
    # Attention has two matmuls forward and four backward. A causal mask needs half of the score matrix.
    half = length // 2
    layer[Matmul(length, head_width, half, "right", heads)] += 2
    layer[Matmul(length, half, head_width, "", heads)] += 2
    layer[Matmul(half, length, head_width, "left", heads)] += 2

    row = Counter({matmul: times * config.num_hidden_layers for matmul, times in layer.items()})
    row.update(_linear(length, width, config.vocab_size, trained))
    return Counter({matmul: times * work.step_rows for matmul, times in row.items()})


def dpo_matmuls(work: Work, config: Any) -> Counter[Matmul]:
    """Count a dense model's matmuls for a step of pairs, with the reference's forward. The head sees only answers."""
    work, width = replace(work, step_rows=2 * work.step_rows), config.hidden_size
    matmuls, answer = step_matmuls(work, config), work.length - prompt_length(work.length)
    for times, rows in ((-work.step_rows, work.length), (work.step_rows, answer)):
        matmuls.update(dict.fromkeys(_linear(rows, width, config.vocab_size, True), times))
    # Forward has a projection's matmul with the transposed weight, and half of attention's that transpose no left.
    for matmul, times in [*matmuls.items()]:
        if matmul.batch > 1 and matmul.transposed != "left":
            matmuls[matmul] += times // 2
        elif matmul.transposed == "right":
            matmuls[matmul] += times
    return +matmuls


def _linear(rows: int, inputs: int, outputs: int, trained: bool, batch: int = 1) -> Iterator[Matmul]:
    yield Matmul(rows, inputs, outputs, "right", batch)
    yield Matmul(rows, outputs, inputs, "", batch)
    if trained:
        yield Matmul(outputs, rows, inputs, "left", batch)


def muon_matmuls(work: Work, config: Any) -> Counter[Matmul]:
    """Count the matmuls of the standard Newton-Schulz iterations on each hidden matrix of a dense model."""
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    matmuls: Counter[Matmul] = Counter()
    for other in (queries, keys, keys, queries, inner, inner, inner):
        short, long = sorted((width, other))
        for matmul in (
            Matmul(short, long, short, "right"),
            Matmul(short, short, short),
            Matmul(short, short, long),
        ):
            matmuls[matmul] += _NEWTON_SCHULZ_STEPS * config.num_hidden_layers
    return matmuls


def seconds(work: Work, matmuls: Counter[Matmul]) -> float:
    """Measure how long the matmuls take if the ranks share them evenly."""
    each = on_ranks("benchmarks.harness.limit", work.ranks, {"matmuls": list(matmuls), "precision": work.precision})
    return sum(taken * times for taken, times in zip(each, matmuls.values(), strict=True)) / work.ranks


def _time_matmuls(matmuls: list[list[Any]], precision: str) -> list[float]:
    with ductile.start() as group:
        calls = [_calls(Matmul(*matmul), group.device, PRECISIONS[precision]) for matmul in matmuls]
        # Each pass tries every matmul, so that a busy moment cannot spoil all the tries of one.
        passes = [[min(_time(call, group) for call in ways) for ways in calls] for _ in range(_TRIES)]
    return [min(tries) for tries in zip(*passes, strict=True)]


def _calls(matmul: Matmul, device: torch.device, dtype: torch.dtype) -> list[Callable[[], Any]]:
    """Return the ways to compute a matmul. Which is the fastest depends on the shape and the device."""

    def operand(rows: int, columns: int, transposed: bool = False) -> torch.Tensor:
        shape = (columns, rows) if transposed else (rows, columns)
        values = torch.empty(matmul.batch, *shape, dtype=dtype, device=device).uniform_(-1, 1)
        return values.mT if transposed else values

    m, k, n, transposed, batch = matmul
    left, right, out = operand(m, k, transposed == "left"), operand(k, n, transposed == "right"), operand(m, n)
    parts = list(zip(left, right, out, strict=True))
    ways: list[Callable[[], Any]] = [lambda: [torch.mm(a, b, out=c) for a, b, c in parts]]
    if native.is_native(left, right):
        ways.append(lambda: [native.matmul(a, b, out=c) for a, b, c in parts])
    return [*ways, functools.partial(torch.bmm, left, right, out=out)] if batch > 1 else ways


def _time(call: Callable[[], Any], group: ductile.Group) -> float:
    """Collective. Return the slowest rank's seconds for one call, with all ranks running at the same time."""
    group.gather(None)
    started, calls = now(group.device), 0
    while (taken := now(group.device) - started) < _TRY_SECONDS or not calls:
        for _ in range(burst := calls or 1):  # Bursts double in length, so a GPU is seldom synchronized.
            call()
        calls += burst
    return max(group.gather(taken / calls))


if __name__ == "__main__":
    serve(_time_matmuls)
