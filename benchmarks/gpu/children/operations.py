"""Time each kernel beside torch's own, at the benchmark's shapes: `python -m benchmarks.gpu.children.operations`.

A time is the sum of the kernels that one call launches, forward and backward, so the host's share is not in it. Every
call has the same inputs, and those that fit the L2 cache stay there. With the argument `cpu` and TRITON_INTERPRET=1,
this is a rehearsal.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from benchmarks.gpu.children.inputs import document_lengths
from benchmarks.gpu.children.profile import kernels_of, slowest, tracer
from benchmarks.gpu.findings import note, reason
from benchmarks.gpu.jobs import Job, job_of
from benchmarks.harness.devices import now
from ductile.data.packing import best_fit
from ductile.kernels import attention, experts, layers, loss, nf4, routing, state, updates
from ductile.kernels.projection import Weight

Ways = dict[str, Callable[[], Any]]
_CALLS = 10


def _random(job: Job, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=job.device)


def _with_backward(inputs: list[Tensor], **functions: Callable[..., Any]) -> Ways:
    leaves = [tensor.requires_grad_() for tensor in inputs]

    def run(function: Callable[..., Any]) -> Any:
        if (result := function(*leaves)) is NotImplemented:
            return result
        outputs = [result] if isinstance(result, Tensor) else [*result]
        return torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs])

    return {way: functools.partial(run, function) for way, function in functions.items()}


def _ceilings(job: Job) -> Iterator[tuple[str, Ways]]:
    side, count = 2 * job.length, 32 * job.length**2
    square, source = _random(job, side, side), _random(job, count)
    yield f"a bf16 matmul of {side} cubed", {"torch": lambda: square @ square}
    yield f"a copy of {source.nbytes:,} bytes", {"torch": source.clone}


def _attention(job: Job) -> Iterator[tuple[str, Ways]]:
    heads, key_heads, width = (job.config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    lengths = document_lengths(job)
    edges = [0, *itertools.accumulate(lengths[index] for index in best_fit(lengths, job.length)[job.step_rows // 2])]
    starts = torch.isin(torch.arange(job.length), torch.tensor(edges))[None]
    band = attention.Band.of(1, job.length, torch.device(job.device), starts=starts)
    offsets = torch.tensor(edges, dtype=torch.int32, device=job.device)

    def ours(*parts: Tensor) -> Tensor:
        return attention.attention.on("cuda")(*parts, None, band, attention.Options(width**-0.5))

    def sdpa(backend: SDPBackend, *parts: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)

    def varlen(*parts: Tensor) -> Tensor:
        spread = (part[0].transpose(0, 1).repeat_interleave(heads // part.shape[1], dim=1) for part in parts)
        return varlen_attn(*spread, offsets, offsets, band.longest, band.longest, window_size=(-1, 0))

    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    stock = {"varlen": varlen} if job.packed else {way: functools.partial(sdpa, b) for way, b in backends.items()}
    inputs = [_random(job, 1, job.length, count, width).transpose(1, 2) for count in (heads, key_heads, key_heads)]
    name = f"attention, heads of {width}" + f", {len(edges) - 1} documents" * job.packed
    yield name, _with_backward(inputs, ours=ours, **stock)


def _experts(job: Job) -> Iterator[tuple[str, Ways]]:
    """The experts' forward and backward, with the weight gradients accumulated in fp32."""
    count, width, inner = (job.config[key] for key in ("num_experts", "hidden_size", "moe_intermediate_size"))
    tokens = _random(job, job.length, width).requires_grad_()
    up, down = ((_random(job, count, *shape) / 32).requires_grad_() for shape in ((2 * inner, width), (width, inner)))
    sums = {weight: torch.zeros_like(weight, dtype=torch.float32) for weight in (up, down)}
    chosen = _random(job, job.length, count).topk(job.config["num_experts_per_tok"]).indices
    rows = routing.sort_choices.plain(chosen, count)

    @torch.no_grad()
    def ours() -> Any:
        first, second = (Weight(*weight.shape[1:], [weight], weight.detach) for weight in (up, down))
        kernel = experts.experts_kernel.on("cuda")(experts.ExpertStack(first, experts.Gate(), second, tokens.dtype))
        if kernel is NotImplemented:
            return kernel
        results = kernel.forward(
            tokens, experts.ExpertGroups(rows.starts, 1, rows.tokens, rows.order, lambda: rows.order)
        )
        return kernel.backward(results, sums, adding=True, idle=())

    def grouped_mm() -> None:
        ends = rows.starts[1:].int()
        hidden = layers.swiglu.plain(F.grouped_mm(tokens[rows.tokens], up.mT, offs=ends))
        results = F.grouped_mm(hidden, down.mT, offs=ends)
        gradients = torch.autograd.grad(results, [up, down, tokens], results.detach())
        for total, gradient in zip(sums.values(), gradients, strict=False):
            total.add_(gradient)

    yield f"{count} experts", {"ours": ours, "grouped_mm": grouped_mm}
    yield "sorting choices", _beside_plain(routing.sort_choices, chosen, count)


def _beside_plain(operation: Any, *arguments: Any) -> Ways:
    return {"ours": lambda: operation.on("cuda")(*arguments), "torch": lambda: operation.plain(*arguments)}


def _layers(job: Job) -> Iterator[tuple[str, Ways]]:
    length, config = job.length, job.config
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    norms = {"ours": lambda x, weight: layers.rms_norm.on("cuda")(x, weight, 1e-5)}
    norms["torch"] = lambda x, weight: F.rms_norm(x, [width], weight, 1e-5)
    yield "RMS norm", _with_backward([_random(job, length, width), _random(job, width)], **norms)
    halves = [_random(job, length, inner) for _ in range(2)]
    yield "SwiGLU", _with_backward(halves, ours=layers.swiglu.on("cuda"), torch=layers.swiglu.plain)
    heads = [
        _random(job, 1, length, config[f"num_{k}_heads"], head).transpose(1, 2) for k in ("attention", "key_value")
    ]
    angles = {"cos": _random(job, 1, length, head), "sin": _random(job, 1, length, head)}
    ways = {"ours": layers.rotate.on("cuda"), "torch": layers.rotate.plain}
    yield "RoPE", _with_backward(heads, **{way: functools.partial(rotate, **angles) for way, rotate in ways.items()})

    logits, factors = _random(job, length, config["vocab_size"]), torch.ones(length, device=job.device)
    labels = torch.randint(config["vocab_size"], (length,), device=job.device)
    stock = _with_backward([logits.clone()], torch=lambda logits: F.cross_entropy(logits.float(), labels))
    yield "cross-entropy", _beside_plain(loss.cross_entropy, logits, labels, factors) | stock
    codes = torch.randint(256, (width * inner // 64, 32), dtype=torch.uint8, device=job.device)
    scales = _random(job, len(codes), 1, dtype=torch.float32)
    yield "NF4 decoding", _beside_plain(nf4.decode_nf4, codes, scales, torch.bfloat16)


def _step(job: Job) -> Iterator[tuple[str, Ways]]:
    count = 4 * job.config["hidden_size"] * job.config["intermediate_size"]  # about a layer's parameters
    weight, gradient, mean, square = (_random(job, count, dtype=torch.float32).abs() for _ in range(4))
    part = _random(job, count)
    ways = _beside_plain(state.add_in_order, [(gradient, [part])]) | {"torch": lambda: gradient.add_(part)}
    yield f"adding {count:,} gradients to their sums", ways
    peaks = torch.zeros(1, dtype=torch.int32, device=job.device)
    integers = state.IntegerSums(torch.zeros_like(gradient, dtype=torch.int64), 2.0**40, peaks, 0)
    yield f"adding {count:,} gradients to fixed sums", _beside_plain(state.add_rounded, [(integers, [part])])

    def norm() -> Any:
        return state.sum_squares.on("cuda")([gradient], state.largest_magnitudes.on("cuda")([gradient]))

    yield "their norm", {"ours": norm, "torch": gradient.norm}
    piece = updates.AdamWPiece(weight, gradient, mean, square, None, None, 1.0, 1, 0.1)
    (parameter := torch.nn.Parameter(weight)).grad = gradient
    ways = _beside_plain(updates.adamw, [piece], updates.AdamWRule(1e-4, (0.9, 0.999), 1e-8, False))
    yield "their AdamW update", ways | {"torch": torch.optim.AdamW([parameter], 1e-4, fused=True).step}


def _time(name: str, ways: Ways, device: torch.device) -> None:
    found: dict[str, Any] = {"ms": {}, "kernels": {}, "faults": {}}
    calls = _CALLS if device.type == "cuda" else 1
    for way, call in ways.items():
        try:
            if call() is NotImplemented:  # This call also compiles it.
                raise RuntimeError("the kernel declined these arguments")
            now(device)
            with tracer(device) as trace:
                for _ in range(calls):
                    call()
                now(device)
            times = [(event.name, event.time_range.elapsed_us() / calls) for event in kernels_of(trace, device)]
        except Exception as error:
            found["faults"][way] = reason(error)
        else:
            found["ms"][way] = round(sum(taken for _, taken in times) / 1000, 4)
            found["kernels"][way] = {kernel["name"]: kernel["ms"] for kernel in slowest(times)[:8]}
    note(operation=name, **found)


def main(device: str = "cuda") -> None:
    if device == "cpu":
        from tests.gpu import interpreter

        interpreter.install()
    memory = torch.cuda.get_device_properties(0).total_memory if device == "cuda" else None
    dense, packed, mixture = (job_of(name, "", 1, memory) for name in ("dense", "packed", "moe"))
    families = [*map(_attention, (dense, packed, mixture)), _experts(mixture), _layers(dense), _step(dense)]
    for family in (_ceilings(dense), *families):
        try:
            for name, ways in family:
                _time(name, ways, torch.device(device))
        except Exception as error:  # Its inputs could not be made. The other families are still timed.
            note(operation=family.__name__.strip("_"), ms={}, kernels={}, faults={"ours": reason(error)})


if __name__ == "__main__":
    main(*sys.argv[1:])
