"""One hyper-connection, forward and backward, beside transformers' with its residual update.

It has 4 streams of width 1,024, and 512 tokens. The wrapped function is a doubling, so all that is timed is the
connection. The overhead is then measured around a real layer's attention and feed-forward.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

import ductile
from benchmarks.harness.case import Case
from benchmarks.harness.devices import now
from benchmarks.harness.processes import in_new_process
from benchmarks.page.markdown import blocks, digits, table
from ductile.kernels.attention import with_fast_attention
from ductile.models.deepseek_v4.connections import use_our_connections

STREAMS, WIDTH, TOKENS, HEADS = 4, 1024, 512, 16
REPEATS = 30

Function = Callable[[Tensor], Tensor]


def in_transformers(connection: nn.Module, streams: Tensor, function: Function) -> Tensor:
    post, mix, read = connection(streams)
    return post.to(streams.dtype)[..., None] * function(read)[..., None, :] + mix.to(streams.dtype).mT @ streams


def seconds(sides: Mapping[str, tuple[Function, Tensor]]) -> dict[str, float]:
    """Return each side's fastest forward and backward. The sides take turns, so load on the host affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(REPEATS):
        for name, (function, x) in sides.items():
            x, gradient = x.detach().requires_grad_(), torch.ones_like(x)
            started = now(x.device)
            function(x).backward(gradient)
            times[name].append(now(x.device) - started)
    return {name: min(taken) for name, taken in times.items()}


def kept_mb(function: Function, x: Tensor) -> float:
    """Return the size of the activations that are saved for backward, including the streams."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(x.detach().requires_grad_())
    return sum(sizes.values()) / 1e6


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inputs, self.output = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.inputs(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.output(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


def overhead(streams: Tensor) -> float:
    attention = Attention()
    attention.forward = with_fast_attention(attention.forward)
    wide = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH, bias=False))
    layer = ductile.HyperLayer(WIDTH, attention, wide, streams=STREAMS).to(streams.device)
    for part in layer.children():
        part.to(torch.float32 if isinstance(part, ductile.HyperConnection) else streams.dtype)

    def plain(x: Tensor) -> Tensor:
        x = x + attention(layer.attention_norm(x))
        return x + wide(layer.feed_forward_norm(x))

    times = seconds({"hyper": (layer, streams), "plain": (plain, streams[:, :, 0].contiguous())})
    return times["hyper"] / times["plain"] - 1


def measure(quick: bool = False) -> dict[str, Any]:
    return in_new_process(_measure, 32 if quick else TOKENS)


def _measure(tokens: int) -> dict[str, Any]:
    precisions = {}
    with ductile.start() as group:
        torch.manual_seed(0)
        ours = ductile.HyperConnection(WIDTH, STREAMS, convention="transformers").to(group.device)
        config = transformers.DeepseekV4Config(hidden_size=WIDTH, hc_mult=STREAMS)
        stock, hooked = (DeepseekV4HyperConnection(config).to(group.device) for _ in range(2))
        for connection in (stock, hooked):
            connection.load_state_dict(ours.state_dict())
        use_our_connections(hooked)
        sides = {
            "ours": functools.partial(ours, function=lambda x: x * 2),
            "hooked": functools.partial(in_transformers, hooked, function=lambda x: x * 2),
            "stock": functools.partial(in_transformers, stock, function=lambda x: x * 2),
        }
        for precision, dtype in {"bf16": torch.bfloat16, "fp32": torch.float32}.items():
            streams = torch.randn(1, tokens, STREAMS, WIDTH, device=group.device).to(dtype)
            expected = sides["stock"](streams).float()
            if not all((side(streams) - expected).norm() < 0.01 * expected.norm() for side in sides.values()):
                raise RuntimeError(f"the sides give different streams in {precision}")
            precisions[precision] = {
                "seconds": seconds({name: (side, streams) for name, side in sides.items()}),
                "kept_mb": {name: kept_mb(side, streams) for name, side in sides.items()},
                "overhead": overhead(streams),
            }
    return {"tokens": tokens, "repeats": REPEATS, "precisions": precisions}


def section(result: dict[str, Any]) -> str:
    labels = {
        "ours": "`HyperConnection`",
        "hooked": "the same in DeepSeek-V4, whose layer updates the streams itself",
        "stock": "transformers",
    }
    head, rows = [""], {name: [label] for name, label in labels.items()}
    for precision, found in result["precisions"].items():
        head += [f"{precision}, ms", "Speed", "MB"]
        for name, row in rows.items():
            taken = found["seconds"][name]
            speed = "" if name == "stock" else f"{found['seconds']['stock'] / taken:.2f}x"
            row += [digits(taken * 1e3), speed, f"{found['kept_mb'][name]:.1f}"]
    costs = " and ".join(f"{found['overhead']:+.0%} in {name}" for name, found in result["precisions"].items())
    return blocks(
        f"""`python -m benchmarks mhc`: one connection's forward and backward, with {STREAMS} streams of width {WIDTH:,}
        and {result["tokens"]} tokens, on one rank. Each time is the fastest of {result["repeats"]}. Memory is the
        activations that are saved for backward, including the streams.""",
        table(head, rows.values()),
        f"""Two connections in place of the plain residual change the time of a layer, with attention and a feed-forward
        of four times the width, by {costs}. The paper's fused GPU kernels cost 6.7%. In bf16 the streams are cast to
        fp32 and back.""",
    )


CASE = Case("Hyper-connections", 130, 1.0, measure, section, needs_bf16=True)
