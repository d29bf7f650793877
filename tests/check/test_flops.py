import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ductile.data.rows import Row
from ductile.estimates.cost import Cost
from ductile.recipe.parser import read_recipe
from ductile.training.flops import listed_peak
from ductile.training.job import Request
from ductile.training.prepare import prepare
from tests.support import tiny
from tests.support.runs import Runs


def _row(*documents):
    ids = np.zeros(sum(documents), np.int32)
    return Row(ids, ids, np.ones(len(ids)), documents if documents[1:] else ())


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_cost_is_what_torch_counts_in_the_stock_model(tmp_path, kind):
    folder = (tiny.save_model if kind == "llama" else tiny.save_mixture)(tmp_path / "model", kind)
    cost = prepare(Request(read_recipe(Runs(None, tmp_path, folder).recipe)), 1, torch.device("cpu")).cost
    model, length = tiny.load_model(folder), 7
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None]).logits.sum().backward()
    # Stock attention computes the masked half too, and the rotary angles are one small matmul.
    expected = cost.token * length + cost.pair * length**2 * len(cost.windows)
    assert counter.get_total_flops() == pytest.approx(expected, abs=2 * 5 * length)


def test_attention_costs_only_the_keys_that_a_query_sees():
    assert Cost(0, 1, (None,)).of([_row(4)]) == 1 + 2 + 3 + 4
    assert Cost(0, 1, (None,)).of([_row(3, 1)]) == 1 + 2 + 3 + 1
    assert Cost(0, 1, (2,)).of([_row(4)]) == 1 + 2 + 2 + 2


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpu_is_known_by_whole_words_of_its_name(name, rate):
    assert listed_peak(name) == rate
