"""`auto` may choose any level for any model, so each of transformers' architectures must keep its bits."""

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ductile
from tests.models.architectures import REFUSED, ROWS, gradients, stock_model
from tests.support.toy import assert_same_bits


def gradients_at(level, folder):
    opened = ductile.open_model(str(folder), torch.float32)
    model = ductile.shard(opened.module.train(), weights=opened.weights, recompute=level)
    torch.manual_seed(3)
    return gradients(model, ROWS)[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if kind not in REFUSED])
def test_no_level_changes_a_bit(kind, tmp_path):
    stock_model(kind, tmp_path)
    expected = gradients_at(False, tmp_path)
    for level in ("selective", True):
        assert_same_bits(gradients_at(level, tmp_path), expected)
