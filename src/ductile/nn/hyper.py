"""Modules whose residual is several hyper-connected streams. The maths is in `mhc`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.nn.mhc import Mixing, read_streams, write_streams

_FIRST_SCALE = 0.01


class HyperConnection(nn.Module):
    """`connection(streams, function)` applies a function of [..., width] to residual streams of [..., streams, width].

    Its parameters are named and laid out as in transformers. With `convention="transformers"` they also mean the same:
    the mixing logits are transposed, and 1e-6 is added in the gates and in each division. Or give your own `eps`.
    """

    keeps_dtype = True  # `shard` does not cast its parameters

    def __init__(
        self,
        width: int,
        streams: int = 4,
        *,
        iterations: int = 20,
        convention: Literal["paper", "transformers"] = "paper",
        eps: float | None = None,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        if convention not in ("paper", "transformers"):
            raise InputError(f"the convention must be paper or transformers, not {convention}")
        if width < 1 or streams < 2 or iterations < 1:
            raise InputError(
                f"a hyper-connection needs a width, 2 or more streams and an iteration, not {width}, {streams} and "
                f"{iterations}"
            )
        self.width, self.streams, transposed = width, streams, convention == "transformers"
        self.mixing = Mixing(iterations, norm_eps, 1e-6 * transposed if eps is None else eps, transposed)
        self.fn = nn.Parameter(torch.empty(streams * (2 + streams), streams * width))
        self.base = nn.Parameter(torch.empty(len(self.fn)))
        self.scale = nn.Parameter(torch.empty(3))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initially the connection reads the mean of the streams, writes equally to each, and mixes them little."""
        n = self.streams
        self.fn.normal_(std=(n * self.width) ** -0.5)
        self.scale.fill_(_FIRST_SCALE)
        self.base.zero_()[:n].fill_(-math.log(n - 1))
        self.base[2 * n :: n + 1].fill_(2.0)

    def forward(self, streams: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        if streams.shape[-2:] != (self.streams, self.width):
            raise InputError(f"the streams must be [..., {self.streams}, {self.width}], not {list(streams.shape)}")
        read, post, mix, streams = read_streams(streams, self.fn, self.base, self.scale, self.mixing)
        result = function(read)
        if not isinstance(result, Tensor) or result.shape != read.shape:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise InputError(f"a function in a hyper-connection must return {list(read.shape)}, not {found}")
        return write_streams(streams, result, post, mix)


class HyperLayer(nn.Module):
    """Your attention, and then your feed-forward, each behind an RMS norm and inside a connection.

    The feed-forward may hold `Experts`. `shared` gets the same input, and is added to its result. The layer's further
    arguments go to the attention, and `options` to both connections.
    """

    def __init__(
        self,
        width: int,
        attention: nn.Module,
        feed_forward: nn.Module,
        shared: nn.Module | None = None,
        *,
        streams: int = 4,
        **options: Any,
    ) -> None:
        super().__init__()
        self.attention_connection = HyperConnection(width, streams, **options)
        self.attention_norm, self.attention = nn.RMSNorm(width, 1e-6), attention
        self.feed_forward_connection = HyperConnection(width, streams, **options)
        self.feed_forward_norm, self.feed_forward, self.shared = nn.RMSNorm(width, 1e-6), feed_forward, shared

    def forward(self, streams: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        streams = self.attention_connection(streams, lambda x: self.attention(self.attention_norm(x), *args, **kwargs))
        return self.feed_forward_connection(streams, self._feed_forward)

    def _feed_forward(self, x: Tensor) -> Tensor:
        x = self.feed_forward_norm(x)
        return self.feed_forward(x) if self.shared is None else self.feed_forward(x) + self.shared(x)


class _LearnedCollapse(nn.Module):
    """Collapses the streams into one by a learned weighted sum, like the `pre` gate of a connection."""

    keeps_dtype = True

    def __init__(self, like: HyperConnection) -> None:
        super().__init__()
        self.mixing = like.mixing
        self.fn = nn.Parameter(torch.empty(like.streams, like.streams * like.width))
        self.base, self.scale = nn.Parameter(torch.empty(like.streams)), nn.Parameter(torch.empty(1))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.fn.normal_(std=self.fn.shape[1] ** -0.5)
        self.base.fill_(-math.log(len(self.fn) - 1))
        self.scale.fill_(_FIRST_SCALE)

    def forward(self, streams: Tensor) -> Tensor:
        x = streams.to(torch.promote_types(streams.dtype, torch.float32))
        with torch.autocast(x.device.type, enabled=False):
            z = F.linear(F.rms_norm(x.flatten(-2), self.fn.shape[1:], eps=self.mixing.norm_eps), self.fn.to(x.dtype))
        pre = (z * self.scale + self.base).sigmoid() + self.mixing.eps
        return (pre[..., None] * x).sum(dim=-2).to(streams.dtype)


class HyperStack(nn.Module):
    """Copies an input of [..., width] into the streams, runs the layers, and collapses the streams to that shape."""

    def __init__(self, layers: Sequence[HyperLayer], collapse: Literal["mean", "learned"] = "mean") -> None:
        super().__init__()
        sizes = {(layer.attention_connection.streams, layer.attention_connection.width) for layer in layers}
        if len(sizes) != 1:
            raise InputError(f"a stack needs layers of one number of streams and one width, not {sorted(sizes)}")
        if collapse not in ("mean", "learned"):
            raise InputError(f"the collapse must be mean or learned, not {collapse}")
        ((self.streams, self.width),) = sizes
        self.layers = nn.ModuleList(layers)
        self.collapse = _LearnedCollapse(layers[0].attention_connection) if collapse == "learned" else None

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        streams = x[..., None, :].expand(*x.shape[:-1], self.streams, x.shape[-1])
        for layer in self.layers:
            streams = layer(streams, *args, **kwargs)
        return streams.mean(dim=-2) if self.collapse is None else self.collapse(streams)


class HyperModel(nn.Module):
    """A language model around a stack, from token ids to logits. The attention must encode positions itself."""

    def __init__(self, vocabulary: int, stack: HyperStack, *, tied: bool = False) -> None:
        super().__init__()
        self.embedding, self.stack = nn.Embedding(vocabulary, stack.width), stack
        self.norm, self.head = nn.RMSNorm(stack.width, 1e-6), nn.Linear(stack.width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Scale the embedding so that a tied head starts with logits of about 1."""
        self.embedding.weight.normal_(std=self.stack.width**-0.5)

    def forward(self, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.head(self.norm(self.stack(self.embedding(ids), *args, **kwargs)))
