"""Integer sums in the library, against a few lines of plain torch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ductile
from ductile import GridError, InputError, NonFiniteError, Window
from ductile.parallel.replicas.integers import IntegerStage
from tests.support import moe, toy
from tests.support.ranks import cut_connections
from tests.support.sharded import whole
from tests.support.toy import assert_same_bits

BATCHES = toy.microbatches([5, 9, 2, 7, 4, 6, 3])


def integer_sums(addends, exponent):
    """The reference: each gradient is rounded onto the grid, and the integers' total is rounded to fp32."""
    total = sum((addend.double() / 2.0**exponent).round().long() for addend in addends)
    return total.float() * 2.0**exponent


def expected_sums(module, exponent):
    each = [toy.gradient_sums(module, [batch])[0] for batch in BATCHES]
    return {name: integer_sums([one[name] for one in each], exponent) for name in each[0]}


def accumulate(window, batches=BATCHES):
    while waiting := batches[window.totals.microbatches :]:
        if window.turn < len(waiting):
            tokens, _, seed = waiting[window.turn]
            torch.manual_seed(seed)
            window.backward(window.model(tokens.to(window.model.group.device)), count=len(tokens) - 1)
        else:
            window.idle()
    return window


def summed(group, build, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ductile.parallel.replicas.reducer.CPU_CHUNK", 3001)
        window = accumulate(Window(ductile.shard(build(), group, **options), sums="fixed"))
        return window.header().fixed.exponent, whole(window.model, window.finish_sums().pieces)


@pytest.mark.parametrize(("world", "replicas"), [(1, 1), (3, 1), (3, 3), (4, 2)])
def test_any_layout_gives_the_sums_of_plain_integers(ranks, world, replicas):
    for exponent, sums in ranks.run(world, summed, toy.Toy, replicas=replicas):
        assert exponent == -42  # 2^-48 of 16 microbatches like the first, rounded down
        assert_same_bits(sums, expected_sums(toy.Toy(), exponent))


@pytest.mark.parametrize(
    ("world", "options"),
    [(2, {"replicas": 2}), (4, {"replicas": 2, "expert_degree": 2, "owners": [0, 0, 5]}), (4, {"expert_degree": 2})],
)
def test_experts_of_any_owners_give_the_sums_of_plain_integers(ranks, world, options):
    exponent, sums = ranks.run(world, summed, moe.mixture, **options)[-1]
    assert_same_bits(sums, expected_sums(moe.mixture(moe.PlainExperts), exponent))


def rounded_on_the_host(group):
    """Each microbatch's gradient on this device, from a floating window of its own."""
    model = ductile.shard(moe.mixture(), group)
    return [whole(model, accumulate(Window(model), [batch]).finish_sums().pieces) for batch in BATCHES]


@pytest.mark.slow
def test_gpus_give_the_sums_of_plain_integers(gpu_ranks):
    (each,), (exponent, sums) = (
        gpu_ranks.run(1, rounded_on_the_host),
        gpu_ranks.run(2, summed, moe.mixture, replicas=2)[0],
    )
    assert_same_bits(sums, {name: integer_sums([one[name] for one in each], exponent) for name in each[0]})


def test_tensor_ranks_give_the_same_sums_on_any_replica_count(ranks):
    options = {"tensor_degree": 2, "tensor_plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}}
    one, two = (ranks.run(4, summed, toy.Toy, replicas=replicas, **options)[0] for replicas in (1, 2))
    assert_same_bits(one[1], two[1])
    toy.assert_close(one[1], expected_sums(toy.Toy(), one[0]), 1e-5)


class Dots(nn.Module):
    """The gradient of `w` is the input, and that of `v` is `share` times it."""

    def __init__(self, share=1.0, size=5):
        super().__init__()
        self.w, self.v, self.share = nn.Parameter(torch.zeros(size)), nn.Parameter(torch.zeros(size)), share

    def forward(self, x):
        return (x * self.w).sum() + (x * self.share * self.v).sum()


def dots(group, share=1.0, **options):
    return Window(ductile.shard(Dots(share), group, replicas=group.world), sums="fixed", **options)


def fill(window, addends, weights=None):
    while waiting := addends[window.totals.microbatches :]:
        if window.turn < len(waiting):
            weight = weights[window.totals.microbatches + window.turn] if weights else 1.0
            window.backward(window.model(waiting[window.turn]), count=1, weight=weight)
        else:
            window.idle()
    return window


def finished(window, addends, weights=None):
    """The grid, the sums of `w`, and how often the window had to run."""
    for attempts in (1, 2):
        exponent = fill(window, addends, weights).header().fixed.exponent
        try:
            return exponent, window.finish_sums().pieces["w"], attempts
        except GridError:
            assert not window.totals.microbatches
    raise AssertionError("the second grid does not fit either")


VECTORS = st.lists(st.integers(-(2**24), 2**24), min_size=5, max_size=5).map(lambda n: torch.tensor(n) / 2.0**24)
WEIGHTS = st.floats(-6, 6).map(lambda power: 10.0**power)
FEW = settings(max_examples=40)


@FEW
@given(st.lists(st.tuples(VECTORS, WEIGHTS), min_size=1, max_size=5), st.integers(-16, 16), st.randoms())
def test_rows_of_any_weights_fit_at_once_and_in_any_order_if_their_total_is_expected(alone, rows, power, random):
    rows, results = [(torch.cat([torch.ones(1), x[1:]]) * weight, weight) for x, weight in rows], []
    for order in (rows, random.sample(rows, len(rows))):
        window = dots(alone, scale=2.0**power)
        window.expect(math.fsum(weight for _, weight in rows))
        results.append(finished(window, *zip(*order, strict=True)))
    (exponent, sums, attempts), other = results
    assert (attempts, exponent, sums.tolist()) == (1, other[0], other[1].tolist())
    assert torch.equal(sums, integer_sums([x * 2.0**power for x, _ in rows], exponent))
    exact = sum(x.double() for x, _ in rows) * 2.0**power
    assert ((sums - exact).abs() <= 2.0**-24 * exact.abs() + 2.0**-45 * exact[0]).all()


@FEW
@given(
    st.lists(
        st.tuples(st.integers(-80, 100), st.lists(st.tuples(VECTORS, WEIGHTS), min_size=1, max_size=3)), max_size=3
    )
)
def test_gradients_of_any_size_never_wrap_and_fit_the_second_time(alone, windows):
    window = dots(alone)
    for power, rows in windows:
        first, addends = window.forecast.shift is None, [x * 2.0**power for x, _ in rows]
        exponent, sums, _ = finished(window, addends, [weight for _, weight in rows])
        exact, largest = sum(x.double() for x in addends), max(x.abs().max().item() for x in addends)
        assert ((sums - exact).abs() <= 2.0**-23 * exact.abs() + len(rows) * 2.0**exponent).all()
        assert not (first and largest) or exponent == -126 or largest * len(rows) >= 2.0 ** (exponent + 24)


@FEW
@given(st.integers(0, 2), st.integers(0, 4), st.sampled_from([math.inf, -math.inf, math.nan]))
def test_a_value_that_is_not_finite_stops_the_save_and_the_step(alone, tmp_path_factory, which, place, bad):
    window, addends = dots(alone), torch.ones(3, 5)
    addends[which, place] = bad
    fill(window, [*addends])
    with pytest.raises(NonFiniteError, match="window/w holds an infinity or a NaN"):
        ductile.save(tmp_path_factory.getbasetemp() / "never-saved", window.model, window=window)
    with pytest.raises(NonFiniteError, match="the gradient of w, v holds an infinity or a NaN"):
        ductile.Optimizer(window.model).step(window.finish())
    assert window.forecast == ductile.Forecast()


def cancelling(group):
    """No partial sum is large on one rank, and each is on two."""
    window, large = dots(group), torch.full((5,), 2.0**18)
    with pytest.raises(GridError, match=r"too large .* 2.62e\+05, in w") as caught:
        fill(window, [large, -large, large, -large, torch.ones(5)]).finish()
    return str(caught.value), finished(window, [large, -large, large, -large, torch.ones(5)])[1].tolist()


def test_overflow_is_judged_for_each_addend_and_so_alike_on_any_layout(ranks):
    (one,), two = ranks.run(1, cancelling), ranks.run(2, cancelling)
    assert two == [one, one] and one[1] == [1.0] * 5


def overflowing_in_two_shares(group):
    """Each tensor rank sends the experts half of one microbatch's tokens, which are all the same."""
    modules = [moe.mixture().eval().requires_grad_(False) for _ in range(2)]
    for module in modules:
        module.blocks[0].experts.bias.requires_grad_()
    plan = {"blocks.1.up": "colwise", "blocks.1.down": "rowwise"}
    model, unsplit = (
        ductile.shard(modules[0], group, tensor_degree=2, tensor_plan=plan),
        ductile.shard(modules[1], group),
    )

    def filled(factor):
        (window := Window(model, sums="fixed")).backward(model(torch.ones(9, dtype=torch.int64)) * factor, count=8)
        return window

    fixed = (window := filled(1.0)).header().fixed
    (peak,), (sums,) = fixed.peaks.values(), whole(model, window.finish_sums().pieces).values()
    assert sums.abs().max().item() == pytest.approx(2 * peak)
    window, moved = filled(0.75 * 2.0 ** (63 + fixed.exponent) / peak), Window(unsplit, sums="fixed")
    moved.load(window.record())
    for one in (window, moved):
        with pytest.raises(GridError, match="too large"):
            one.finish()


def test_the_tensor_ranks_shares_of_an_experts_gradient_cannot_wrap_together_even_if_the_degree_is_lowered(ranks):
    ranks.run(2, overflowing_in_two_shares)


def test_a_gradient_that_is_too_small_beside_the_others_is_named_once(alone, caplog):
    window = dots(alone, share=2.0**-45)
    assert [fill(window, [torch.ones(5)]).finish().too_small for _ in range(2)] == [("v",)] * 2
    assert caplog.text.count("The gradient of v is so small") == 1
    assert fill(dots(alone, share=0.0), [torch.ones(5)]).finish().too_small == ()


def test_one_window_of_tiny_gradients_does_not_run_again_and_many_refine_the_grid(alone):
    window = dots(alone)
    finished(window, [torch.ones(5)])
    results = [finished(window, [torch.full((5,), 2.0**-60)]) for _ in range(60)]
    assert {attempts for _, _, attempts in results} == {1}
    assert (results[0][1].tolist(), results[-1][1].tolist()) == ([0.0] * 5, [2.0**-60] * 5)


def test_a_weight_of_zero_gives_zeros_whatever_the_gradients(alone):
    for value in (math.nan, 1e30):
        assert fill(dots(alone), [torch.full((5,), value)], [0.0]).finish().pieces["w"].tolist() == [0.0] * 5


def with_a_broken_link(group, failures):
    """The third chunk's stage fails on rank 1, that often. Returns the sums, and whether `finish_sums` raised."""
    reduce, calls, raised = IntegerStage.reduce, [], False

    def failing(stage, *arguments):
        calls.append(None)
        if group.rank == 1 and 3 <= len(calls) < 3 + failures:
            cut_connections(stage.group)
            raise ConnectionError("the link is down")
        return reduce(stage, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(IntegerStage, "reduce", failing)
        patch.setattr("ductile.parallel.replicas.reducer.CPU_CHUNK", 3001)
        patch.setattr("ductile.parallel.replicas.reducer.RETRIES", 1)
        window = accumulate(Window(ductile.shard(toy.Toy(), group, replicas=2)))
        try:
            sums = window.finish_sums()
        except ductile.ReductionFailure:
            window.load(window.record())
            raised, sums = True, window.finish_sums()
    return whole(window.model, sums.pieces), raised


@pytest.mark.parametrize("failures", [1, 2])
def test_a_reduction_that_fails_half_way_is_retried_or_leaves_a_window_of_the_same_bits(ranks, failures):
    for sums, raised in ranks.run(2, with_a_broken_link, failures):
        assert raised == (failures == 2)
        assert_same_bits(sums, expected_sums(toy.Toy(), -42))


def sent_bytes(group, sums):
    window, sent = fill(Window(ductile.shard(Dots(size=64), group, replicas=2), sums=sums), [torch.ones(64)]), []
    all_to_all, all_gather = ductile.Group.all_to_all, ductile.Group.all_gather
    storages = {piece.untyped_storage().data_ptr() for piece in window.view().gradients.values()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ductile.Group, "all_to_all", lambda g, x, *n: sent.append(x.nbytes / 2) or all_to_all(g, x, *n))
        patch.setattr(ductile.Group, "all_gather", lambda g, x: sent.append(x.nbytes) or all_gather(g, x))
        pieces = window.finish().pieces.values()
    return sum(sent), {piece.untyped_storage().data_ptr() for piece in pieces} == storages


def test_integers_cost_half_as_many_bytes_again_and_no_second_copy(ranks):
    (floating, _), (fixed, in_place) = (ranks.run(2, sent_bytes, sums)[0] for sums in ("float", "fixed"))
    assert in_place and fixed == 1.5 * floating > 0


def test_a_windows_memory_is_used_again_only_once_its_gradients_are_dropped(alone):
    window = dots(alone)
    first, second = (fill(window, [torch.full((5,), value)]).finish().pieces["w"] for value in (1.0, 2.0))
    address = second.data_ptr()
    del second
    third = fill(window, [torch.full((5,), 3.0)]).finish().pieces["w"]
    assert (first.tolist(), third.tolist(), third.data_ptr()) == ([1.0] * 5, [3.0] * 5, address)


def test_a_record_moves_and_a_loaded_window_keeps_its_kind_until_it_is_finished(alone, tmp_path):
    model = ductile.shard(toy.Toy(), alone)
    accumulate(Window(model, sums="fixed"), BATCHES[:3]).record().save(tmp_path / "record")
    halves = [ductile.move_window([ductile.WindowRecord.load(tmp_path / "record")], rank=r, world=2) for r in (0, 1)]
    for choice, then in (("auto", "fixed"), ("float", "float")):
        window = Window(model, sums=choice)
        window.load(ductile.move_window(halves, rank=0, world=1))
        assert_same_bits(whole(model, accumulate(window).finish_sums().pieces), expected_sums(toy.Toy(), -42))
        assert window.sums == then


def disagreeing(group):
    window = dots(group)
    window.expect(1.0 + group.rank)
    with pytest.raises(InputError, match="the expected weight or forecast differs"):
        fill(window, [torch.ones(5)])


def test_bad_settings_are_refused(ranks, alone):
    ranks.run(2, disagreeing)
    with pytest.raises(InputError, match="auto, float or fixed, not 'int'"):
        Window(ductile.shard(Dots(), alone), sums="int")
    with pytest.raises(InputError, match=r"cannot be torch\.float64"):
        dots(alone, dtype=torch.float64)
    with pytest.raises(InputError, match="not negative"):
        dots(alone).expect(math.nan)
