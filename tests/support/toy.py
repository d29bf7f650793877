"""A small model of awkward sizes, and plain single-process PyTorch to train it. Nothing here imports Ductile."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, INNER = 101, 38, 22


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return x + self.gain * self.down(self.drop(F.silu(self.up(self.norm(x)))))


class Toy(nn.Module):
    def __init__(self, dropout=0.0, layers=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, use=None):
        """The sum of next-token losses. `use` picks the blocks that run."""
        x = self.embed(tokens[:-1]) * 0.1
        for index in range(len(self.blocks)) if use is None else use:
            x = self.blocks[index](x)
        return F.cross_entropy(self.head(x).float(), tokens[1:], reduction="sum")


def microbatches(targets, seed=0, uses=None):
    """Each is (tokens, the blocks to use, the seed of its dropout)."""
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randint(VOCABULARY, (count + 1,), generator=generator), uses and uses[index], seed * 1000 + index)
        for index, count in enumerate(targets)
    ]


def gradient_sums(model, batches):
    """fp32 sums in microbatch order, of the parameters that got a gradient; and the sum of the losses."""
    sums, total = {}, 0.0
    for tokens, use, seed in batches:
        model.zero_grad()
        torch.manual_seed(seed)
        loss = model(tokens, use)
        loss.backward()
        total += loss.item()
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                sums[name] = sums.get(name, 0.0) + parameter.grad.float()
    return sums, total


def assert_same_bits(actual, expected):
    """Compares bytes, so +0 differs from -0, and a NaN equals itself."""
    assert expected, "there is nothing to compare"
    assert actual.keys() == expected.keys()
    different = [name for name in expected if _bits(actual[name]) != _bits(expected[name])]
    assert not different, f"other bits in {different}"


def _bits(tensor):
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def assert_close(actual, expected, tolerance):
    """Each tensor, relative to its norm. One that is all rounding noise is held against the largest tensor."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(tensor.double().norm() for tensor in expected.values())
    errors = {
        name: ((actual[name].double() - tensor.double()).norm() / max(tensor.double().norm(), floor)).item()
        for name, tensor in expected.items()
    }
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
