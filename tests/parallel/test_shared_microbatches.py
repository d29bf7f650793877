"""Ranks that share a microbatch but are given different things all raise one error, and can then go on."""

import pytest
import torch

import ductile
from ductile import InputError
from ductile.nn.experts import routing_of
from tests.models.architectures import ROWS, gradients
from tests.support import tiny
from tests.support.runs import HEADS, slow_except
from tests.support.toy import assert_close

IDS = torch.tensor([ROWS[0]["input_ids"]])


def with_one_rank_astray(group, folder, layout):
    opened = ductile.open_model(str(folder))
    model = ductile.shard(opened.module, group, weights=opened.weights, **layout)
    window, loss, astray, said = ductile.Window(model), ductile.CausalLoss(model), group.rank == group.world - 1, {}

    def train(ids=IDS, labels=IDS, weights=None):
        window.backward(loss(ids, labels, weights), count=10)

    def call(ids=IDS):
        window.backward(model(input_ids=ids, labels=ids).loss, count=1)

    def stray_choice(_, args):
        """Only the last token, so only the last rank of a microbatch, is sent to an expert that does not exist."""
        return args[0], torch.cat([args[1][:-1], args[1][-1:] + 99]), *args[2:]

    def choose_wrongly():
        with next(filter(routing_of, model.module.modules())).register_forward_pre_hook(stray_choice):
            train()

    mistakes = {
        "tokens": (train, lambda: train(IDS.flip(1))),
        "labels": (train, lambda: train(labels=IDS.flip(1))),
        "weights": (train, lambda: train(weights=torch.rand(IDS.shape).bfloat16())),
        "length": (train, lambda: train(IDS[:, :4], IDS[:, :4])),
        "idle": (train, window.idle),
        "idle without gradients": (torch.no_grad()(lambda: loss(IDS, IDS)), model.idle),
        "one direct call": (train, call),
        "direct calls": (call, lambda: call(IDS[:, :4])),
        "choice": (train, choose_wrongly),
    }
    for name, (right, wrong) in mistakes.items():
        with pytest.raises(InputError) as raised:
            (wrong if astray else right)()
        said[name] = str(raised.value)
    return said, gradients(model, ROWS)


@pytest.mark.parametrize(
    ("world", "kind"),
    slow_except([(2, "tensor"), (2, "context")], [(w, k) for w in (2, 4) for k in ("tensor", "context")]),
)
def test_a_rank_that_runs_something_else_stops_all_ranks_with_one_message(ranks, tmp_path, world, kind):
    folder = tiny.save_mixture(tmp_path, "qwen3_moe", **HEADS)
    (said, (_, actual)), *others = ranks.run(world, with_one_rank_astray, folder, {f"{kind}_degree": 2})
    assert all(theirs == said for theirs, _ in others)
    assert f"on rank {world - 1}: the router of layer 0 chose an expert outside" in said.pop("choice")
    for name, message in said.items():
        assert f"{kind} ranks {world - 2} and {world - 1} share a microbatch, but" in message, name
    assert_close(actual, tiny.gradients(tiny.load_model(folder), ROWS)[1], 1e-5)
