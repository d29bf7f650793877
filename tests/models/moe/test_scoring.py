"""How a router scores its logits is found from its outputs, whatever its code looks like."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ductile import InputError
from ductile.models.build import build_on_meta
from ductile.models.moe.routers import Routers
from ductile.models.moe.scoring import scoring_of
from tests.support import tiny

LOGITS = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))


class Router(nn.Module):
    def __init__(self, score, top_k=2):
        super().__init__()
        self.weight, self.score, self.top_k = nn.Parameter(torch.empty(5, 8, device="meta")), score, top_k

    def forward(self, hidden):
        logits = F.linear(hidden, self.weight)
        weights, chosen = self.score(logits).topk(self.top_k)
        return logits, 2.5 * weights / weights.sum(dim=1, keepdim=True), chosen


def assert_scores_by(router, score):
    torch.testing.assert_close(scoring_of(router)(LOGITS), F.normalize(score(LOGITS), p=1))


def mixture(kind, **settings):
    config = tiny.config_of(kind, **tiny.MIXTURES.get(kind, {}) | {"num_experts_per_tok": 2} | settings)
    return build_on_meta(config, torch.bfloat16)


@pytest.mark.parametrize("top_k", [1, 2, 5])
@pytest.mark.parametrize("score", [torch.exp, lambda x: 1 / (1 + (-x).exp())], ids=["softmax", "sigmoid"])
def test_softmax_and_sigmoid_are_found_though_the_code_names_neither(score, top_k):
    router, state = Router(score, top_k), torch.get_rng_state()
    assert_scores_by(router, score)
    assert router.top_k == top_k and router.weight.is_meta and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("score", [lambda x: (x / 1.1).softmax(dim=1), lambda x: x.sigmoid().square(), torch.ones_like])
def test_any_other_scoring_is_unknown(score):
    assert scoring_of(Router(score)) is None


def test_a_router_that_returns_no_choices_is_unknown():
    assert scoring_of(nn.Linear(8, 5)) is None


@pytest.mark.parametrize(
    ("kind", "settings", "score"),
    [
        ("mixtral", {}, torch.exp),
        ("deepseek_v3", {}, torch.sigmoid),
        ("minimax_m2", {"num_local_experts": 5}, torch.sigmoid),  # whose router takes its bias as an argument
        ("cohere2_moe", {"num_experts": 5, "expert_selection_fn": "softmax"}, torch.exp),
        ("cohere2_moe", {"num_experts": 5, "expert_selection_fn": "sigmoid"}, torch.sigmoid),
    ],
)
def test_a_models_router_is_recognised(kind, settings, score):
    assert_scores_by(mixture(kind, **settings).model.layers[-1].mlp.gate, score)


def test_a_balancing_loss_is_refused_for_an_unknown_router():
    model = mixture("mixtral")
    Routers(model).require(balance=True, bias=False)
    model.model.layers[1].mlp.gate = Router(torch.square)
    with pytest.raises(InputError, match="score them in one known way"):
        Routers(model).require(balance=True, bias=False)
