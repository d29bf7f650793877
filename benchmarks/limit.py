"""The matrix-product limit: how long the products that a job cannot do without take alone, on all ranks at once."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import ductile
from benchmarks.common import Work, now, on_ranks, serve
from ductile.files.dtypes import PRECISIONS
from ductile.kernels.cpu.native import matmul as native

_NEWTON_SCHULZ_STEPS = 5
_TRIES, _TRY_SECONDS = 3, 0.02


class Product(NamedTuple):
    """`batch` times [m, k] by [k, n]. `flipped` names the operand that lies transposed in memory."""

    m: int
    k: int
    n: int
    flipped: str = ""
    batch: int = 1

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n


def step_products(work: Work, config: Any) -> Counter[Product]:
    """Forward and backward of all of a step's rows, each a microbatch."""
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
    # Attention has two products forward and four backward. Causality needs half of each square.
    half = length // 2
    layer[Product(length, head_width, half, "right", heads)] += 2
    layer[Product(length, half, head_width, "", heads)] += 2
    layer[Product(half, length, head_width, "left", heads)] += 2

    row = Counter({product: times * config.num_hidden_layers for product, times in layer.items()})
    row.update(_linear(length, width, config.vocab_size, trained))
    return Counter({product: times * work.step_rows for product, times in row.items()})


def _linear(rows: int, inputs: int, outputs: int, trained: bool, batch: int = 1) -> Iterator[Product]:
    yield Product(rows, inputs, outputs, "right", batch)
    yield Product(rows, outputs, inputs, "", batch)
    if trained:
        yield Product(outputs, rows, inputs, "left", batch)


def muon_products(config: Any) -> Counter[Product]:
    """Plain Newton-Schulz iterations on each hidden matrix of a dense model."""
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    products: Counter[Product] = Counter()
    for other in (queries, keys, keys, queries, inner, inner, inner):
        short, long = sorted((width, other))
        for product in (
            Product(short, long, short, "right"),
            Product(short, short, short),
            Product(short, short, long),
        ):
            products[product] += _NEWTON_SCHULZ_STEPS * config.num_hidden_layers
    return products


def seconds(work: Work, config: Any) -> float:
    """For a step, or with Muon for its update, if the ranks share the products evenly."""
    products = muon_products(config) if work.optimizer == "muon" else step_products(work, config)
    each = on_ranks("benchmarks.limit", work.ranks, {"products": list(products), "precision": work.precision})
    return sum(taken * times for taken, times in zip(each, products.values(), strict=True)) / work.ranks


def _time_products(products: list[list[Any]], precision: str) -> list[float]:
    with ductile.start() as group:
        calls = [_calls(Product(*product), group.device, PRECISIONS[precision]) for product in products]
        # Each pass tries every product, so that a busy moment cannot spoil all the tries of one.
        passes = [[min(_time(call, group) for call in ways) for ways in calls] for _ in range(_TRIES)]
    return [min(tries) for tries in zip(*passes, strict=True)]


def _calls(product: Product, device: torch.device, dtype: torch.dtype) -> list[Callable[[], Any]]:
    """The ways to compute it. Which is the fastest depends on the shape and the device."""

    def operand(rows: int, columns: int, flipped: bool = False) -> torch.Tensor:
        shape = (columns, rows) if flipped else (rows, columns)
        values = torch.empty(product.batch, *shape, dtype=dtype, device=device).uniform_(-1, 1)
        return values.mT if flipped else values

    m, k, n, flipped, batch = product
    left, right, out = operand(m, k, flipped == "left"), operand(k, n, flipped == "right"), operand(m, n)
    parts = list(zip(left, right, out, strict=True))
    ways: list[Callable[[], Any]] = [lambda: [torch.mm(a, b, out=c) for a, b, c in parts]]
    if native.is_native(left, right):
        ways.append(lambda: [native.matmul(a, b, out=c) for a, b, c in parts])
    return [*ways, functools.partial(torch.bmm, left, right, out=out)] if batch > 1 else ways


def _time(call: Callable[[], Any], group: ductile.Group) -> float:
    """Collective. The slowest rank's seconds for one call. The ranks start together, and go on for as long."""
    group.gather(None)
    started, calls = now(group.device), 0
    while (taken := now(group.device) - started) < _TRY_SECONDS or not calls:
        for _ in range(burst := calls or 1):  # ever longer, so that a GPU seldom waits for the clock
            call()
        calls += burst
    return max(group.gather(taken / calls))


if __name__ == "__main__":
    serve(_time_products)
