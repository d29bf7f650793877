import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ductile
from ductile import InputError
from tests.parallel.batches import BATCHES, sums_of
from tests.support.sharded import run_rounds, whole
from tests.support.toy import Toy, assert_close, assert_same_bits, gradient_sums, microbatches


def check_against_one_process(ranks, world, module, batches, dtype=torch.float32, **options):
    results = ranks.run(world, sums_of, module, batches, compute_dtype=dtype, **options)
    expected, loss = gradient_sums(module.to(dtype), batches)
    for sums, total in results:
        assert_same_bits(sums, expected)
        assert total == loss
    return expected


QUICK = {(2, torch.float16), (3, torch.float32), (4, torch.bfloat16)}


@pytest.mark.parametrize(
    ("world", "dtype"),
    [
        pytest.param(world, dtype, marks=[pytest.mark.slow] * (world > 1 and (world, dtype) not in QUICK))
        for world in (1, 2, 3, 4)
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    ],
    ids=str,
)
def test_gradient_sums_have_the_bits_of_one_plain_process(ranks, world, dtype):
    check_against_one_process(ranks, world, Toy(dropout=0.2), BATCHES, dtype)


@pytest.mark.parametrize(
    "options", [{"recompute": True}, {"prefetch": False}, {"keep_gathered": True}, {"units": []}, {"per_round": 2}]
)
def test_recompute_prefetch_units_and_short_rounds_keep_the_bits(ranks, options):
    check_against_one_process(ranks, 3, Toy(dropout=0.2), BATCHES, **options)


def test_without_exact_the_sums_are_equal_to_rounding(ranks):
    sums, _ = ranks.run(3, sums_of, Toy(), BATCHES, exact=False)[0]
    assert_close(sums, gradient_sums(Toy(), BATCHES)[0], 1e-6)


@pytest.mark.parametrize("recompute", [False, True])
def test_ranks_may_use_different_parameters_of_equal_size(ranks, recompute):
    batches = microbatches([4, 6, 3, 5, 2, 7], uses=[[0], [1], [2], [], [0, 2], [1, 1]])
    check_against_one_process(ranks, 2, Toy(), batches, recompute=recompute)


def test_kept_weights_serve_a_rank_that_skipped_their_unit_before(ranks):
    batches = microbatches([4, 6, 3, 5, 2], uses=[[0], [1], [1, 2], [0], [0, 1, 2]])
    check_against_one_process(ranks, 2, Toy(), batches, keep_gathered=True, recompute=True)


def test_weights_that_are_loaded_inside_a_window_replace_the_kept_ones():
    model, tokens = ductile.shard(Toy(), keep_gathered=True), BATCHES[1][0]
    run_rounds(model, ductile.Window(model), BATCHES[:1])
    model.load(ductile.shard(Toy(seed=1)).record())
    with torch.no_grad():
        assert model(tokens) == Toy(seed=1)(tokens)


def test_a_parameter_first_used_last_has_an_fp32_gradient_and_one_never_used_has_none(ranks):
    batches = microbatches([4, 6, 3], uses=[[0], [0], [0, 1]])
    expected = check_against_one_process(ranks, 2, Toy(), batches, torch.bfloat16)
    assert expected["blocks.1.up.weight"].dtype == torch.float32
    assert "blocks.2.up.weight" not in expected


def test_frozen_parameters_and_whole_frozen_units_pass_gradients_on_and_get_none(ranks):
    module = Toy()
    module.blocks[1].requires_grad_(False)
    module.blocks[2].up.requires_grad_(False)
    expected = check_against_one_process(ranks, 3, module, BATCHES)
    assert "blocks.2.up.weight" not in expected


def test_a_parameter_tied_across_units_gets_both_gradients_once(ranks):
    module = Toy()
    module.blocks[2].up.weight = module.blocks[0].up.weight
    check_against_one_process(ranks, 3, module, BATCHES)


class Unusual(Toy):
    """A unit returns a view of its weight, one leaves a loss on the side, and one checkpoints a part of itself."""

    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.randn(20, 38))

        def forward(self, length):
            return self.rows[:length]

    class Side(nn.Linear):
        def forward(self, x):
            out = checkpoint(super().forward, x, use_reentrant=False)
            self.penalty = (out @ self.weight).square().mean()
            return out

    def __init__(self):
        super().__init__(layers=0)
        self.blocks.extend([self.Table(), self.Side(38, 38), nn.Linear(38, 38)])

    def forward(self, tokens, use):
        positions = self.blocks[0](len(tokens))
        x = self.blocks[2](self.blocks[1](self.embed(tokens))) * positions
        return x.square().sum() + self.blocks[1].penalty


def test_views_of_weights_side_losses_and_inner_checkpoints_are_right(ranks):
    check_against_one_process(ranks, 2, Unusual(), BATCHES)


def gathered_at_once(group):
    model = ductile.shard(Toy(layers=6), group)
    seen = []

    def count(*_):
        seen.append(sum(not block.up.weight.is_meta for block in model.module.blocks))

    for block in model.module.blocks:
        block.up.register_forward_hook(count)
        block.up.register_full_backward_hook(count)
    run_rounds(model, ductile.Window(model), BATCHES[:2])
    left = [name for name, p in model.module.named_parameters() if not p.is_meta]
    return seen, left, {name: len(piece) for name, piece in model.pieces.items()}


def test_a_rank_holds_its_pieces_and_one_unit_at_a_time(ranks):
    for seen, left, lengths in ranks.run(2, gathered_at_once):
        assert seen == [1] * 12
        assert left == []
        assert (lengths["embed.weight"], lengths["blocks.0.gain"]) == (101 * 19, 1)
        assert "head.weight" not in lengths


def unequal_seeds(group):
    model = ductile.shard(Toy(layers=1, seed=group.rank), group)
    return {name: model.full_tensor(name) for name in model.pieces}


def test_the_weights_are_those_of_rank_0(ranks):
    assert_same_bits(ranks.run(3, unequal_seeds)[2], {n: p.detach() for n, p in Toy(layers=1).named_parameters()})


def unequal_models(group):
    with pytest.raises(InputError, match="ranks 0 and 1 disagree on the model"):
        ductile.shard(Toy(layers=2 + group.rank), group)


def test_ranks_with_different_models_are_refused_together(ranks):
    ranks.run(2, unequal_models)


@torch.no_grad()
def evaluate(group):
    model = ductile.shard(Toy(), group)
    return model(BATCHES[group.rank][0]).item() if group.rank < 2 else model.idle()


def test_a_rank_may_idle_through_evaluation(ranks):
    assert ranks.run(3, evaluate) == [Toy()(BATCHES[0][0]).item(), Toy()(BATCHES[1][0]).item(), None]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model, tokens: model(tokens, [1, 0]), "blocks.0 ran after blocks.1"),
        (lambda model, tokens: model.module(tokens), "call the model that shard"),
        (lambda model, tokens: model(tokens).backward(), "only through Window.backward"),
        (lambda model, tokens: (model(tokens), model(tokens)), "twice in one round"),
        (lambda model, tokens: model.module.blocks[0].up.weight.sum(), "blocks.0.up.weight is sharded"),
        (lambda model, tokens: ductile.shard(model.module), "already sharded"),
        (lambda model, tokens: model.full_tensor("embed.wieght"), "Did you mean embed.weight"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse(ductile.shard(Toy()), BATCHES[1][0])


def test_a_refused_module_is_left_as_it_was():
    module = Toy()
    with pytest.raises(InputError, match=r"lies inside the unit blocks\.0"):
        ductile.shard(module, units=[module.blocks[0], module.blocks[0].up])
    with pytest.raises(InputError, match=r"not torch\.float64"):
        ductile.shard(module, storage_dtype=torch.float64)
    assert module(BATCHES[1][0]) == Toy()(BATCHES[1][0])


def test_a_meta_model_cannot_run_until_it_has_weights():
    with torch.device("meta"):
        module = Toy()
    with pytest.raises(InputError, match="meta device"):
        ductile.shard(module)(BATCHES[0][0])


def out_of_order_on_rank_1(group):
    model = ductile.shard(Toy(), group)
    window, (tokens, _, _) = ductile.Window(model), BATCHES[1]
    with pytest.raises(InputError, match=r"on rank 1: the unit blocks\.0 ran after"):
        window.backward(model(tokens, [1, 0] if group.rank else [0, 1]), count=15)
    with pytest.raises(InputError, match="on rank 1"), torch.no_grad():
        model(tokens, [1, 0] if group.rank else [0, 1])
    run_rounds(model, window, BATCHES)
    return whole(model, window.finish_sums().pieces)


def test_misuse_on_one_rank_is_refused_on_all_and_training_can_go_on(ranks):
    assert_same_bits(ranks.run(2, out_of_order_on_rank_1)[0], gradient_sums(Toy(), BATCHES)[0])


def test_a_window_whose_backward_failed_half_way_is_refused_until_it_is_cleared(tmp_path):
    model = ductile.shard(Toy())
    window = ductile.Window(model)
    failing = model.module.blocks[0].up.register_full_backward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_rounds(model, window, BATCHES)
    failing.remove()
    for use in (
        window.finish_sums,
        window.record,
        window.idle,
        lambda: ductile.save(tmp_path / "a", model, None, window),
    ):
        with pytest.raises(InputError, match="failed half way"):
            use()
    window.clear()
    run_rounds(model, window, BATCHES)
    assert_same_bits(whole(model, window.finish_sums().pieces), gradient_sums(Toy(), BATCHES)[0])


def test_a_buffer_that_the_forward_changes_behind_autograds_back_is_refused():
    module = nn.Linear(3, 3)
    module.register_buffer("average", torch.zeros(3))
    module.register_forward_hook(lambda module, _, out: out + module.average.data.add_(1))
    model = ductile.shard(module)
    with pytest.raises(InputError, match="changed the buffer average"):
        ductile.Window(model).backward(model(torch.ones(3)).sum(), count=1)


def test_a_buffer_that_the_forward_changes_is_refused():
    model = ductile.shard(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    with pytest.raises(InputError, match=r"changed the buffer 1\."):
        ductile.Window(model).backward(model(torch.randn(4, 3)).sum(), count=4)
