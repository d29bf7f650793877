"""One hyper-connection, forward and backward, beside transformers' with its residual update: python -m benchmarks.mhc

It has 4 streams of width 1,024, and 512 tokens. The wrapped function is a doubling, so all that is timed is the
connection. The overhead is then measured around a real layer's attention and feed-forward.
"""

import functools
import time
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

import ductile
from benchmarks.common import describe_machine
from ductile.models.connections import use_our_connections
from ductile.nn.attention import with_fast_attention

STREAMS, WIDTH, TOKENS, HEADS = 4, 1024, 512, 16
REPEATS = 30

Function = Callable[[Tensor], Tensor]


def in_transformers(connection: nn.Module, streams: Tensor, function: Function) -> Tensor:
    post, mix, read = connection(streams)
    return post.to(streams.dtype)[..., None] * function(read)[..., None, :] + mix.to(streams.dtype).mT @ streams


def seconds(sides: Mapping[str, tuple[Function, Tensor]]) -> dict[str, float]:
    """The fastest forward and backward of each. They take turns, so that a busy moment falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(REPEATS):
        for name, (function, x) in sides.items():
            x, gradient = x.detach().requires_grad_(), torch.ones_like(x)
            started = _now(x)
            function(x).backward(gradient)
            times[name].append(_now(x) - started)
    return {name: min(taken) for name, taken in times.items()}


def kept_mb(function: Function, x: Tensor) -> float:
    """Of all that is saved for backward, the streams included and the parameters left out."""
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


def _now(tensor: Tensor) -> float:
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    print(describe_machine())
    with ductile.start() as group:
        torch.manual_seed(0)
        ours = ductile.HyperConnection(WIDTH, STREAMS, convention="transformers").to(group.device)
        config = transformers.DeepseekV4Config(hidden_size=WIDTH, hc_mult=STREAMS)
        stock, hooked = (DeepseekV4HyperConnection(config).to(group.device) for _ in range(2))
        for connection in (stock, hooked):
            connection.load_state_dict(ours.state_dict())
        use_our_connections(hooked)
        sides = {
            "Ductile": functools.partial(ours, function=lambda x: x * 2),
            "Ductile's, in transformers' layer": functools.partial(in_transformers, hooked, function=lambda x: x * 2),
            "transformers": functools.partial(in_transformers, stock, function=lambda x: x * 2),
        }
        for dtype in (torch.bfloat16, torch.float32):
            streams = torch.randn(1, TOKENS, STREAMS, WIDTH, device=group.device).to(dtype)
            expected = sides["transformers"](streams).float()
            assert all((side(streams) - expected).norm() < 0.01 * expected.norm() for side in sides.values())
            times = seconds({name: (side, streams) for name, side in sides.items()})
            memory = {name: kept_mb(side, streams) for name, side in sides.items()}
            print(f"{dtype!s:36}{'ms':>8}{'speed':>8}{'MB kept':>9}{'share':>7}")
            for name in sides:
                speed, share = times["transformers"] / times[name], memory[name] / memory["transformers"]
                print(f"{name:36}{times[name] * 1e3:8.1f}{speed:7.2f}x{memory[name]:9.1f}{share:7.2f}")
            print(f"A layer with two connections takes {overhead(streams):.1%} longer than with a plain residual")


if __name__ == "__main__":
    main()
