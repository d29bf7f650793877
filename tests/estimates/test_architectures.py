"""Every architecture of transformers, shrunk, gets an estimate."""

from contextlib import suppress

import pytest
import torch

from ductile.estimates.choice import choose
from ductile.estimates.cost import cost_of
from ductile.estimates.room import Room
from ductile.estimates.sizes import sizes_of
from ductile.estimates.speed import Rates
from ductile.models.build import build_on_meta
from ductile.recipe.keys import Recipe
from ductile.training.fitting.settle import layouts_of
from tests.models.architectures import KINDS, REFUSED
from tests.models.shrink import tiny_configs

pytestmark = pytest.mark.slow

FIELDS = {"model": "m", "output": "o", "steps": 1, "precision": "bf16", "data": {"train": "t"}}
WITHOUT_ONE_WIDTH = "blt", "pi0", "pi05"  # Their jobs try the levels in turn.


def built(kind):
    for make in tiny_configs(kind):
        with suppress(Exception):
            return build_on_meta(make(), torch.bfloat16)
    pytest.skip(f"{kind} cannot be built tiny")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in REFUSED])
def test_an_architecture_has_a_cost_and_is_estimated_without_drawing_a_random_number(kind):
    module, recipe = built(kind), Recipe.model_validate(FIELDS)
    before = torch.get_rng_state()
    assert cost_of(module).token > 0
    if kind not in WITHOUT_ONE_WIDTH:
        sizes = sizes_of(module, None, {}, recipe, torch.device("cpu"), (1, 64))
        found = choose(layouts_of(sizes, recipe, 1, 2, {}), Room(2, *[1e12] * 4), Rates.assumed(on_cpu=True))
        assert found.fits and found.levels.recompute is False
    assert before.equal(torch.get_rng_state())
