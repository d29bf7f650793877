import torch
import torch.nn.functional as F
from torch import nn

import ductile
from ductile import WindowRecord
from tests.support.toy import assert_same_bits


class Gated(ductile.Experts):
    matrices = ("gate", "up", "down")

    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Parameter(torch.randn(5, 24, 38) / 6) for _ in range(2))
        self.down = nn.Parameter(torch.randn(5, 38, 24) / 6)

    def expert(self, weights, rows):
        inner = F.silu(self.project(weights, "gate", rows)) * self.project(weights, "up", rows)
        return self.project(weights, "down", inner)


def as_bytes(tensors):
    return {name: tensor.clone().view(torch.uint8) if len(tensor) else tensor for name, tensor in tensors.items()}


def assert_same_record(actual, expected):
    if isinstance(expected, WindowRecord):
        assert repr(actual.header) == repr(expected.header)
        assert actual.gradients.keys() == expected.gradients.keys()
        if expected.gradients:
            assert_same_bits(as_bytes(actual.gradients), as_bytes(expected.gradients))
        return
    assert (actual.options, actual.placements, actual.roles) == (expected.options, expected.placements, expected.roles)
    assert {n: state.clock for n, state in actual.states.items()} == {n: s.clock for n, s in expected.states.items()}
    for name, state in expected.states.items():
        assert_same_bits(as_bytes(actual.states[name].tensors), as_bytes(state.tensors))
