import pytest
import torch

from tests.support.toy import assert_same_bits


@pytest.mark.parametrize(
    "one, other",
    [
        ({"a": torch.tensor(0.0)}, {"a": torch.tensor(-0.0)}),
        ({"a": torch.zeros(2, 3)}, {"a": torch.zeros(3, 2)}),
        ({"a": torch.zeros(2)}, {"a": torch.zeros(2, dtype=torch.int32)}),
        ({"a": torch.zeros(2)}, {"b": torch.zeros(2)}),
        ({}, {}),
    ],
)
def test_assert_same_bits_can_fail(one, other):
    with pytest.raises(AssertionError):
        assert_same_bits(one, other)
