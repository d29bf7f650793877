"""The longest row that a model takes, and the length that it was made for."""

import pytest
import torch
import transformers

from ductile.models.limits import context_length, position_limit
from tests.support import tiny


def built(kind, **settings):
    return transformers.AutoModelForCausalLM.from_config(tiny.config_of(kind, **settings))


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {}), ("roberta", {"is_decoder": True, "pad_token_id": 1})])
def test_the_limit_is_the_longest_row_that_a_table_of_positions_takes(kind, settings):
    model = built(kind, **settings)
    limit = position_limit(model)
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))
    assert context_length(model) == limit


@pytest.mark.parametrize(("factor", "expected"), [(2.0, 64), (8.0, 128)])
def test_rope_has_no_limit_and_yarn_can_only_lengthen_the_context(factor, expected):
    yarn = {"rope_type": "yarn", "rope_theta": 50.0, "factor": factor, "original_max_position_embeddings": 16}
    model = built("llama", rope_parameters=yarn)
    assert (position_limit(model), context_length(model)) == (None, expected)
