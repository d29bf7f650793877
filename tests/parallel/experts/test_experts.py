import pytest
import torch
import torch.distributed as dist

import ductile
from ductile import InputError
from tests.support import moe
from tests.support.moe import PlainExperts, mixture
from tests.support.sharded import run_rounds, whole, whole_state
from tests.support.toy import assert_close, assert_same_bits, gradient_sums, microbatches

BATCHES = microbatches([1, 15, 7, 2, 9, 30, 4])
LAYOUTS = [
    (1, None),
    (3, None),
    (2, [0, 3, 5]),
    (3, [0, 1, 1, 5]),
    (4, [0, 3, 5]),
    (4, [0, 0, 5]),
    (4, {0: "local", 2: [0, 2, 2, 4, 5]}),
]


@pytest.fixture(scope="module")
def plain_sums():
    return gradient_sums(mixture(PlainExperts), BATCHES)[0]


def cases(quick, slow):
    return [*quick, *(pytest.param(*case, marks=pytest.mark.slow) for case in slow)]


def sums_of(group, module, owners, batches=BATCHES, threads=1, **options):
    torch.set_num_threads(threads)
    model = moe.shard(module, group, owners, **options)
    run_rounds(model, window := ductile.Window(model), batches)
    return whole(model, window.finish_sums().pieces)


def test_experts_work_without_sharding():
    ours, plain = mixture().eval(), mixture(PlainExperts).eval()
    assert_close(gradient_sums(ours, BATCHES)[0], gradient_sums(plain, BATCHES)[0], 1e-6)


@pytest.mark.parametrize(
    ("world", "owners", "recompute"),
    cases(
        [(*layout, index % 2 == 0) for index, layout in enumerate(LAYOUTS)],
        [(*layout, index % 2 == 1) for index, layout in enumerate(LAYOUTS)],
    ),
    ids=str,
)
def test_any_owners_give_the_bits_of_one_plain_process(ranks, plain_sums, world, owners, recompute):
    assert_same_bits(ranks.run(world, sums_of, mixture(), owners, recompute=recompute)[-1], plain_sums)


@pytest.mark.parametrize(
    ("options", "layouts"),
    cases(
        [({"compute_dtype": torch.bfloat16}, LAYOUTS[3:4]), ({"threads": 2}, LAYOUTS[2:3])],
        [({"compute_dtype": torch.bfloat16}, LAYOUTS[2:5:2]), ({"threads": 2}, LAYOUTS[3:5])],
    ),
    ids=str,
)
def test_dropout_inside_an_expert_does_not_depend_on_its_owner(ranks, options, layouts):
    module, batches = mixture(), BATCHES[:4]
    without = ranks.run(1, sums_of, module, None, batches, **options)[0]
    module.blocks[0].experts.dropout = 0.3
    expected = ranks.run(1, sums_of, module, None, batches, **options)[0]
    assert not torch.equal(expected["blocks.0.experts.up"], without["blocks.0.experts.up"])
    for world, owners in layouts:
        assert_same_bits(ranks.run(world, sums_of, module, owners, batches, recompute=True, **options)[0], expected)


def sums_under_autocast(group, owners):
    """Autocast covers only a rank's own forward, so an idle rank serves the others from outside it."""
    module = mixture()
    module.forward = torch.autocast("cpu", torch.bfloat16)(module.forward)
    return sums_of(group, module, owners, BATCHES[1:4])


def test_an_idle_owner_gives_the_same_bits_under_autocast(ranks):
    assert_same_bits(ranks.run(2, sums_under_autocast, [0, 3, 5])[0], ranks.run(1, sums_under_autocast, None)[0])


def test_dropout_inside_an_expert_is_new_in_each_call():
    module = mixture().eval()
    module.blocks[0].experts.dropout = 0.3
    model = ductile.shard(module)
    with torch.no_grad():
        assert model(BATCHES[1][0]) != model(BATCHES[1][0])


@pytest.mark.parametrize(("world", "owners"), cases(LAYOUTS[1:3], LAYOUTS[3:5]), ids=str)
def test_merged_groups_are_equal_to_rounding(ranks, plain_sums, world, owners):
    sums = ranks.run(world, sums_of, mixture(), owners, exact=False)[0]
    assert_close(sums, plain_sums, 1e-5)


@pytest.mark.parametrize("only_experts_train", [False, True])
def test_all_tokens_may_go_to_one_owner(ranks, only_experts_train):
    ours, plain = mixture(), mixture(PlainExperts)
    for module in (ours, plain):
        for block in (module.blocks[0], module.blocks[2]):
            block.router.bias.data[3:] += 4
        for name, parameter in module.named_parameters():
            if only_experts_train and not name.endswith("experts.down"):
                parameter.requires_grad_(False)
    expected = gradient_sums(plain, BATCHES)[0]
    assert not expected["blocks.0.experts.down"][:3].any()  # idle experts have zeros, and are present
    assert_same_bits(ranks.run(4, sums_of, ours, [0, 3, 5], recompute=only_experts_train)[0], expected)


@pytest.mark.parametrize("recompute", [False, True])
def test_an_owner_serves_a_layer_that_it_skips_and_a_layer_that_all_skip_has_no_gradient(ranks, recompute):
    batches = microbatches([4, 6, 3, 5, 2], uses=[[0], [1], [], [0, 1], [1]])
    expected = gradient_sums(mixture(PlainExperts), batches)[0]
    assert "blocks.2.experts.up" not in expected
    assert_same_bits(ranks.run(2, sums_of, mixture(), [0, 2, 5], batches, recompute=recompute)[1], expected)


def with_a_dropped_row_and_evaluation(group, **options):
    module = mixture()
    model = moe.shard(module, group, [0, 3, 5], **options)
    window = ductile.Window(model)
    with torch.no_grad():
        torch.manual_seed(0)
        loss = model.idle() if group.rank else model(BATCHES[1][0]).item()
    if group.rank:
        module.embed.register_forward_hook(lambda _, inputs, out: out * torch.nan)
        model(BATCHES[2][0])
        window.idle()
    else:
        run_rounds(model, window, BATCHES[1:2])
    return loss, whole(model, window.finish_sums().pieces)


@pytest.mark.parametrize("recompute", [False, True])
def test_an_idle_ranks_own_row_is_dropped_even_if_it_is_nan(ranks, recompute):
    loss, sums = ranks.run(2, with_a_dropped_row_and_evaluation, recompute=recompute)[0]
    assert_same_bits(sums, gradient_sums(mixture(PlainExperts), BATCHES[1:2])[0])
    plain = mixture(PlainExperts)
    torch.manual_seed(0)
    assert loss == plain(BATCHES[1][0]).item()


def test_an_idle_ranks_nan_row_is_dropped_from_merged_groups_too(ranks):
    _, sums = ranks.run(2, with_a_dropped_row_and_evaluation, exact=False)[0]
    assert_close(sums, gradient_sums(mixture(PlainExperts), BATCHES[1:2])[0], 1e-5)


def after_a_group_of_the_users_own(group):
    dist.new_group([0, 1])
    return sums_of(group, mixture(), [0, 3, 5])


def test_the_users_own_process_groups_do_not_confuse_the_grid(ranks, plain_sums):
    assert_same_bits(ranks.run(4, after_a_group_of_the_users_own)[0], plain_sums)


def test_muon_never_mixes_experts_even_where_each_has_only_a_vector():
    with pytest.raises(InputError, match="holds experts"):
        roles = {"blocks.0.experts.bias": ductile.Role("muon")}
        ductile.Optimizer(ductile.shard(mixture()), muon=ductile.Muon(), roles=roles)


def muon_step(group, owners):
    model = moe.shard(mixture(), group, owners)
    roles = {
        name: ductile.Role("muon", stack=True)
        for name in model.placements
        if name.endswith(("experts.up", "experts.down"))
    }
    optimizer = ductile.Optimizer(model, muon=ductile.Muon(0.1, dtype=torch.float32), roles=roles, clip=0.1)
    run_rounds(model, window := ductile.Window(model), BATCHES)
    exchanges, real = [], dist.all_to_all_single
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", lambda *args, **kwargs: exchanges.append(1) or real(*args, **kwargs))
        norm = optimizer.step(window.finish())
    return whole_state(model, optimizer), norm, len(exchanges)


@pytest.fixture(scope="module")
def muon_step_alone(ranks):
    return ranks.run(1, muon_step, None)[0]


@pytest.mark.parametrize(("world", "owners"), cases(LAYOUTS[2::2], LAYOUTS[1::2]), ids=str)
def test_muon_on_experts_keeps_its_bits_and_an_owner_of_one_rank_sends_nothing(ranks, muon_step_alone, world, owners):
    expected, expected_norm, _ = muon_step_alone
    results = ranks.run(world, muon_step, owners)
    assert_same_bits(results[-1][0], expected)
    assert results[-1][1] == expected_norm
    assert any(exchanges for _, _, exchanges in results) == (owners not in ([0, 1, 1, 5], [0, 3, 5]) or world == 4)


def full_tensors(group):
    model = moe.shard(mixture(), group, [0, 1, 1, 5])
    return {name: model.full_tensor(name) for name in model.pieces if name.startswith("blocks.0.experts")}


def test_full_tensor_joins_the_experts_of_uneven_owners(ranks):
    expected = dict(mixture().blocks[0].experts.named_parameters("blocks.0.experts"))
    assert_same_bits(ranks.run(3, full_tensors)[1], expected)


def bad_choice_on_rank_1(group):
    module = mixture()
    if group.rank:
        module.blocks[0].experts.register_forward_pre_hook(lambda _, args: (args[0], args[1] + 5, args[2]))
    model = moe.shard(module, group, [0, 3, 5])
    with pytest.raises(InputError, match="on rank 1: the router of layer 0 chose an expert outside 0 to 4"):
        run_rounds(model, ductile.Window(model), BATCHES)


def test_a_router_that_chooses_no_expert_is_refused_on_all_ranks(ranks):
    ranks.run(2, bad_choice_on_rank_1)


def tallies(group):
    model = ductile.shard(torch.nn.Linear(1, 1), group)
    window = ductile.Window(model)
    for _ in range(2):
        if group.rank == 0:
            window.idle()
            continue
        out = model(torch.ones(1)).sum()
        window.backward(
            out * 0 + 1, count=1, auxiliary=(out - out.detach() + 1) * 0.5, tally=torch.tensor([2**55, group.rank])
        )
    with pytest.raises(InputError, match="one length"):
        window.backward(model(torch.ones(1)).sum(), count=1, tally=torch.ones(3, dtype=torch.int64))
    return window.totals, whole(model, window.finish_sums().pieces)["bias"].item()


def test_an_auxiliary_loss_is_trained_and_totalled_apart_and_tallies_are_exact(ranks):
    assert ranks.run(3, tallies)[0] == (ductile.Totals(4, 4, 4, 4.0, 2.0, (2**57, 6)), 2.0)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda m: None, {"units": []}, "must be inside one of the units"),
        (lambda m: setattr(m.blocks[0], "more", m.blocks[2].experts), {}, "2 modules of experts"),
        (lambda m: setattr(m.blocks[2].experts, "up", m.blocks[0].experts.up), {}, "tied to .* in another unit"),
        (lambda m: setattr(m.blocks[0].experts, "gain", m.blocks[0].shared.gain), {}, "first dim"),
    ],
)
def test_experts_that_cannot_have_owners_are_refused(spoil, options, message):
    spoil(module := mixture())
    with pytest.raises(InputError, match=message):
        ductile.shard(module, **options)
