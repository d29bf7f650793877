import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ductile
from ductile import AdamW, Clip, InputError, LossScale, NonFiniteError, Optimizer, Role, Schedule
from ductile.optim.norm import tensor_norms
from tests.optim.references import CLIPS, torch_adamw
from tests.support.sharded import as_gradients, bag, piece_of, run_rounds, whole, whole_state
from tests.support.toy import Toy, assert_close, assert_same_bits, microbatches

SHAPES = {"matrix": (101, 38), "long": (200_003,), "vector": (3,), "scalar": (), "empty": (0, 4)}


def drawn(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}


def steps_of(skip=()):
    return [{name: g for name, g in drawn(step).items() if (name, step) not in skip} for step in (1, 2, 3)]


def train(group, steps, dtype=torch.float32, threads=1, **options):
    torch.set_num_threads(threads)
    model = bag(group, drawn(0, dtype))
    optimizer = Optimizer(model, **options)
    norms = [optimizer.step(as_gradients(group, gradients)) for gradients in steps]
    return whole(model), whole_state(model, optimizer), norms


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adamw_equals_torchs_with_one_clock_a_parameter(ranks, amsgrad):
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": amsgrad}
    steps = steps_of(skip=[("matrix", 1), ("vector", 2), *(("scalar", step) for step in (1, 2, 3))])
    _, state, _ = ranks.run(3, train, steps, adamw=AdamW(**settings))[0]
    assert_close(state, torch_adamw(steps, drawn(0), **settings), 1e-6)
    assert (state["clock/matrix"], state["scalar"]) == (2, drawn(0)["scalar"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"threads": 3},
        {"adamw": AdamW(0.1, weight_decay=0.1, cautious=True, amsgrad=True), "clip": Clip(1.0, 50.0, 20.0)},
        {"dtype": torch.bfloat16},
        {"dtype": torch.bfloat16, "masters": False},
        {"dtype": torch.float16, "masters": False, "threads": 2},
    ],
)
@pytest.mark.parametrize("worlds", [(3,), pytest.param((2, 4), marks=pytest.mark.slow)], ids=str)
def test_an_update_has_the_same_bits_on_any_rank_count(ranks, options, worlds):
    options = {"adamw": AdamW(0.1, weight_decay=0.1), "clip": 1.0} | options
    _, expected, norms = ranks.run(1, train, steps_of(), **options)[0]
    for world in worlds:
        _, state, other_norms = ranks.run(world, train, steps_of(), **options)[-1]
        assert_same_bits(state, expected)
        assert other_norms == norms


def test_masters_keep_updates_that_bf16_would_lose(alone):
    weights, state, _ = train(alone, steps_of(), torch.bfloat16, adamw=AdamW(1e-4))
    expected = torch_adamw(steps_of(), drawn(0, torch.bfloat16), lr=1e-4, weight_decay=0)
    masters = {name: state[f"master/{name}"] for name in SHAPES}
    assert_close(masters, {name: expected[name] for name in SHAPES}, 1e-6)
    assert_same_bits(weights, {name: master.bfloat16() for name, master in masters.items()})
    _, state, _ = train(alone, steps_of(), torch.bfloat16, masters=False)
    assert (state["exp_avg/matrix"].dtype, "master/matrix" in state) == (torch.bfloat16, False)


def test_cautious_decay_acts_only_where_the_update_agrees_and_a_role_can_switch_decay_off(alone):
    model = bag(alone, {"a": torch.tensor([2.0, 2.0, -2.0]), "b": torch.tensor([2.0])})
    optimizer = Optimizer(model, AdamW(0.1, weight_decay=1.0, cautious=True), roles={"b": Role(decay=False)})
    optimizer.step(as_gradients(alone, {"a": torch.tensor([1.0, -1.0, -1.0]), "b": torch.ones(1)}))
    assert_close(whole(model), {"a": torch.tensor([1.7, 2.1, -1.7]), "b": torch.tensor([1.9])}, 1e-6)


@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_equals_torchs_and_the_norm_is_from_before_it(ranks, clip):
    _, state, norms = ranks.run(2, train, steps_of(), adamw=AdamW(0.1), clip=clip)[1]
    assert_close(state, torch_adamw(steps_of(), drawn(0), clip=CLIPS[clip], lr=0.1, weight_decay=0), 1e-6)
    assert norms[0] == pytest.approx(torch.cat([g.double().flatten() for g in drawn(1).values()]).norm().item(), 1e-8)


@given(st.integers(-140, 120), st.integers(1, 300), st.sampled_from([torch.float32, torch.float64]))
def test_the_norm_is_accurate_at_any_magnitude_and_in_any_order(exponent, length, dtype):
    values = (torch.randn(length, generator=torch.Generator().manual_seed(length)).double() * 2.0**exponent).to(dtype)
    norm, reversed_norm = tensor_norms([values, values.flip(0)], ductile.Group())
    assert norm == reversed_norm
    assert norm == pytest.approx(values.double().norm().item(), rel=1e-7, abs=2.0**-115)


def test_the_norm_keeps_a_million_small_values_beside_one_large(alone):
    values = torch.cat([torch.full((1_000_000,), 1e-5), torch.ones(1)])
    assert tensor_norms([values], alone)[0] == pytest.approx(math.sqrt(1 + 1e-4), rel=1e-9)


def infinite_on_one_rank(group, dtype, folder):
    model = ductile.shard(Toy(), group, compute_dtype=dtype)
    window, optimizer = ductile.Window(model), Optimizer(model, AdamW(0.1, weight_decay=0.1), clip=1.0)
    run_rounds(model, window, microbatches([3, 4]))
    optimizer.step(window.finish())
    before = whole_state(model, optimizer)
    window.backward(model(torch.arange(5)) * (math.inf if group.rank == 1 else 1.0), count=4)
    with pytest.raises(NonFiniteError, match="nothing was saved"):
        ductile.save(folder / "poisoned", model, optimizer, window)
    with pytest.raises(NonFiniteError, match="nothing was updated"):
        optimizer.step(window.finish())
    one_slot = {"embed.weight": torch.zeros_like(model.pieces["embed.weight"])}
    one_slot["embed.weight"][0] = math.nan if group.rank == 2 else 0.0
    with pytest.raises(NonFiniteError, match=r"embed\.weight"):
        optimizer.step(ductile.Gradients(one_slot, ductile.Totals(1, 1, 1)))
    assert_same_bits(whole_state(model, optimizer), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_infinity_on_one_rank_stops_all_with_nothing_changed_or_saved(ranks, dtype, tmp_path):
    ranks.run(3, infinite_on_one_rank, dtype, tmp_path)
    assert list(tmp_path.iterdir()) == []


def bad_steps(group):
    model = bag(group, drawn(0))
    optimizer = Optimizer(model)
    good = as_gradients(group, drawn(1))
    for message, gradients, factor in [
        ("still scaled", ductile.Gradients(good.pieces, good.totals, 8.0), 1.0),
        ("lr_factor", good, math.nan),
        ("disagree", good, 1.0 + group.rank),
        (
            "disagree",
            ductile.Gradients({"vector": piece_of(torch.ones(3), 0, 2)} if group.rank else {}, good.totals),
            1.0,
        ),
    ]:
        with pytest.raises(InputError, match=message):
            optimizer.step(gradients, lr_factor=factor)
    assert optimizer.record().states == {}


def test_a_bad_step_is_refused_on_all_ranks(ranks):
    ranks.run(2, bad_steps)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (Schedule("constant", 5, 2), [0.5, 1, 1, 1, 1]),
        (Schedule("linear", 6, 2), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (Schedule("cosine", 3), [1, 0.75, 0.25]),
        (Schedule("cosine", 2, final=0.2), [1, 0.6]),
        (Schedule("wsd", 8, 2, decay_steps=4), [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        (Schedule("linear", 2, 4), [0.25, 0.5]),
    ],
)
def test_schedules(schedule, factors):
    assert [schedule(step) for step in range(1, schedule.steps + 1)] == pytest.approx(factors)


def test_the_loss_scale_halves_below_one_and_doubles_after_enough_good_windows():
    scale = LossScale(1.0, growth_interval=2).after(overflow=False).after(overflow=True)
    assert (scale.scale, scale.good_windows) == (0.5, 0)
    assert scale.after(overflow=False).after(overflow=False) == LossScale(1.0, 0, 2)
