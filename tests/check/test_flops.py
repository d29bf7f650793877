import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from ductile.data.rows import Row
from ductile.estimates.cost import AttentionCost, Cost, cost_of
from ductile.models.build import build_on_meta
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
    expected = cost.token * length + sum(layer.pair for layer in cost.attention) * length**2
    assert counter.get_total_flops() == pytest.approx(expected, abs=2 * 5 * length)


def test_attention_costs_only_the_keys_that_a_query_sees():
    full, sliding = (Cost(0, (AttentionCost(1, window),)) for window in (None, 2))
    assert full.of([_row(4)]) == 1 + 2 + 3 + 4
    assert full.of([_row(3, 1)]) == 1 + 2 + 3 + 1
    assert sliding.of([_row(4)]) == 1 + 2 + 2 + 2


def test_each_layer_is_counted_with_its_own_heads():
    kinds = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
    config = transformers.Gemma4TextConfig(num_attention_heads=4, head_dim=8, global_head_dim=16, **kinds)
    cost = cost_of(build_on_meta(config, torch.float32))
    assert cost.attention == (AttentionCost(12 * 4 * 8, 5), AttentionCost(12 * 4 * 16, None))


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
