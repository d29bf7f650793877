import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ductile
from ductile import AdamW, InputError, Muon, Optimizer, Piece, Role, StateError
from ductile.optim import muon_plan
from ductile.optim.muon_plan import plan_exchanges
from ductile.optim.newton_schulz import orthogonalise
from tests.optim.references import STACK_ROLES, matrices_of, newton_schulz
from tests.support.sharded import as_gradients, bag, whole, whole_state
from tests.support.toy import assert_close, assert_same_bits

SHAPES = {
    "tall": (9, 8),
    "wide": (2, 8),
    "tiny": (1, 2),
    "large": (38, 101),
    "experts": (5, 22, 38),
    "fused": (3, 38, 44),
    "none": (0, 4),
}
ROLES = {name: STACK_ROLES.get(name, Role("muon")) for name in SHAPES}
POLAR_EXPRESS = (
    (8.2051, -22.9019, 16.4607),
    (4.0669, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (1.875, -1.25, 0.375),
)


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


STEPS = [drawn(1), {name: g for name, g in drawn(2).items() if name != "wide"}, drawn(3)]


def reference_change(options, clip=None):
    """Whole matrices in fp64, straight from the formulas."""
    weights = {name: tensor.double() for name, tensor in drawn(0).items()}
    momenta, beta = {}, options.momentum
    for gradients in STEPS:
        norm = torch.cat([g.double().flatten() for g in gradients.values()]).norm()
        for name, gradient in gradients.items():
            g = gradient.double() * (min(1, clip / (norm + 1e-6)) if clip else 1)
            if options.form == "ema":
                m = momenta[name] = beta * momenta.get(name, 0) + (1 - beta) * g
                direction = (1 - beta) * g + beta * m if options.nesterov else m
            else:
                m = momenta[name] = beta * momenta[name] + (1 - options.dampening) * g if name in momenta else g
                direction = g + beta * m if options.nesterov else m
            for p, d in zip(matrices_of(name, weights[name]), matrices_of(name, direction), strict=True):
                x = newton_schulz(d, options.coefficients, options.steps)
                k = (
                    0.2 * math.sqrt(max(p.shape))
                    if options.scaling == "adamw"
                    else math.sqrt(max(1, len(p) / p.shape[1]))
                )
                decayed = p * (x * p >= 0) if options.cautious else p
                p -= options.lr * options.weight_decay * decayed + options.lr * k * x
    return {name: weights[name] - start for name, start in drawn(0).items()}


def train(group, options, steps=STEPS, threads=1, dtype=torch.float32, budget=None, **settings):
    torch.set_num_threads(threads)
    model = bag(group, {name: tensor.to(dtype) for name, tensor in drawn(0).items()})
    optimizer = Optimizer(model, muon=options, roles=ROLES, **settings)
    with pytest.MonkeyPatch.context() as patch:
        if budget:
            patch.setattr(muon_plan, "EXCHANGE_ELEMENTS", budget)
        for gradients in steps:
            optimizer.step(as_gradients(group, gradients))
    return {name: tensor - drawn(0)[name] for name, tensor in whole(model).items()}, whole_state(model, optimizer)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_decay": 0.3, "scaling": "shape"},
        {"weight_decay": 0.3, "cautious": True, "nesterov": False},
        {"form": "sgd", "dampening": 0.4, "momentum": 0.8},
        {"form": "sgd", "nesterov": False, "steps": 3},
        {"coefficients": POLAR_EXPRESS, "steps": 6},
        {"gram": True, "steps": 7},
    ],
)
def test_every_option_equals_the_fp64_whole_matrix_reference(ranks, settings):
    options = Muon(lr=0.5, dtype=torch.float64, **settings)
    assert_close(ranks.run(3, train, options)[0][0], reference_change(options), 1e-5)


@pytest.mark.parametrize("world", [1, 2, *(pytest.param(world, marks=pytest.mark.slow) for world in (3, 4))])
def test_with_clipping_active_it_equals_whole_matrix_muon_on_any_rank_count(ranks, world):
    options = Muon(lr=0.5, dtype=torch.float32)
    change, state = ranks.run(world, train, options, clip=0.1)[-1]
    assert_close(change, reference_change(options, clip=0.1), 1e-4)
    assert state["ema_momentum/tall"].norm() < 0.01  # the update alone would hide a missing clip


@pytest.mark.parametrize("scaling", ["shape", "adamw"])
def test_it_is_close_to_torchs_muon(alone, scaling):
    parameters = {name: drawn(0)[name].requires_grad_() for name in ("tall", "wide", "large")}
    adjust = "original" if scaling == "shape" else "match_rms_adamw"
    optimizer = torch.optim.Muon(parameters.values(), lr=0.1, weight_decay=0.1, adjust_lr_fn=adjust)
    for gradients in STEPS:
        for name, parameter in parameters.items():
            parameter.grad = gradients[name].clone() if name in gradients else None
        optimizer.step()
    change, _ = train(alone, Muon(lr=0.1, weight_decay=0.1, scaling=scaling))
    expected = {name: parameter.detach() - drawn(0)[name] for name, parameter in parameters.items()}
    assert_close({name: change[name] for name in expected}, expected, 0.02)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (Muon(0.1, 0.1), {}),
        (Muon(0.1, 0.1, dtype=torch.float32), {"threads": 2}),
        (Muon(0.1, 0.1, cautious=True, form="sgd", dampening=0.1, dtype=torch.float32, gram=True), {}),
        (Muon(0.1, 0.1), {"dtype": torch.bfloat16}),
        (Muon(0.1, 0.1), {"dtype": torch.bfloat16, "masters": False}),
    ],
)
@pytest.mark.parametrize("layouts", [[(3, 1)], pytest.param([(2, None), (4, None)], marks=pytest.mark.slow)], ids=str)
def test_it_has_the_same_bits_on_any_rank_count_and_with_any_buffer_size(ranks, options, settings, layouts):
    _, expected = ranks.run(1, train, options, clip=1.0, **settings)[0]
    for world, budget in layouts:
        assert_same_bits(ranks.run(world, train, options, clip=1.0, budget=budget, **settings)[-1][1], expected)


def test_one_experts_gradient_leaves_the_other_experts_bits_alone(ranks):
    changed = drawn(1)
    changed["experts"][2] *= torch.rand(22, 38) * 100
    first, second = (ranks.run(3, train, Muon(0.1), [step])[0][1]["experts"] for step in (drawn(1), changed))
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [True, True, False, True, True]


def test_a_zero_gradient_gives_a_zero_update(alone):
    change, _ = train(alone, Muon(0.1), [{name: torch.zeros(shape) for name, shape in SHAPES.items()}])
    assert not any(tensor.any() for tensor in change.values())


@pytest.mark.parametrize("decay", [0.0, 2.0])
def test_the_gram_form_stays_stable_in_bf16_on_a_matrix_of_low_rank(decay):
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(96, 400, generator=generator), full_matrices=False)
    matrix = (left * torch.arange(1, 97.0) ** -decay) @ right
    assert 0.6 < torch.linalg.matrix_norm(orthogonalise(matrix.bfloat16(), Muon(gram=True)).float(), 2) < 1.3


@given(
    st.lists(st.lists(st.integers(0, 12), min_size=2, max_size=3).map(tuple), max_size=12),
    st.integers(1, 9),
    st.integers(1, 400),
)
def test_a_plan_has_each_matrix_once_within_bounded_buffers(shapes, world, budget):
    pieces = [(str(index), Piece(shape, 0, world)) for index, shape in enumerate(shapes)]
    plan = plan_exchanges(pieces, world, budget)
    covered = Counter((m.name, index) for exchange in plan for m in exchange for index in range(m.start, m.stop))
    assert covered == Counter((name, index) for name, piece in pieces for index in range(piece.numel))
    limit = max([budget, *(shape[-1] * shape[-2] + world for shape in shapes)])
    for exchange in plan:
        sent, received = Counter(), Counter()
        for matrix in exchange:
            received[matrix.worker] += matrix.stop - matrix.start
            sent.update(dict(matrix.parts()))
        assert max([*sent.values(), *received.values()]) <= limit


def test_a_plan_balances_the_work_and_puts_many_matrices_in_an_exchange():
    layer = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
    plan = plan_exchanges([(str(index), Piece(shape, 0, 4)) for index, shape in enumerate(layer * 30)], 4)
    loads = Counter()
    for matrix in (matrix for exchange in plan for matrix in exchange):
        short, long = sorted(matrix.piece.shape)
        loads[matrix.worker] += short * short * (2 * long + short)
    assert len(plan) <= 3
    assert len(loads) == 4 and max(loads.values()) < 1.02 * min(loads.values())


def test_experts_that_one_rank_holds_whole_stay_there():
    (exchange,) = plan_exchanges([("experts", Piece((6, 4, 5), 0, 3))], 3)
    assert sorted((matrix.start // 20, matrix.worker) for matrix in exchange) == [(e, e // 2) for e in range(6)]


@pytest.mark.parametrize(
    ("roles", "muon", "message"),
    [
        ({"vector": Role("muon")}, Muon(), r"vector: Muon needs a matrix.*\(4,\)"),
        ({"stack": Role("muon")}, Muon(), "stack: Muon needs a matrix or a declared stack"),
        ({"matrix": Role("muon", stack=True)}, Muon(), "needs a stack"),
        ({"matrix": Role("muon", parts=2)}, Muon(), "2 equal matrices"),
        ({"matrix": Role("muon")}, None, "no Muon settings"),
        ({"matirx": Role("muon")}, Muon(), "Did you mean matrix"),
        ({}, Muon(), "no parameters"),
    ],
)
def test_a_wrong_role_is_refused(alone, roles, muon, message):
    model = bag(alone, {"vector": torch.ones(4), "matrix": torch.ones(3, 4), "stack": torch.ones(2, 3, 4)})
    with pytest.raises(InputError, match=message):
        Optimizer(model, muon=muon, roles=roles)


def test_a_record_loads_only_where_its_state_means_the_same(alone):
    def optimizer(roles=ROLES, **settings):
        return Optimizer(bag(alone, drawn(0)), muon=Muon(**settings), roles=roles)

    (first := optimizer()).step(as_gradients(alone, drawn(1)))
    record = first.record()
    with pytest.raises(StateError, match=r"muon\.lr differs: 0\.0001 and 0\.5"):
        optimizer(lr=0.5).load(record)
    with pytest.raises(StateError, match=r"ema_momentum.*sgd_momentum"):
        optimizer(form="sgd").load(record, accept_options=True)
    with pytest.raises(StateError, match="tall: the saved role"):
        optimizer(ROLES | {"tall": Role()}).load(record, accept_options=True)
    (second := optimizer(lr=0.5)).load(record, accept_options=True)
    second.step(as_gradients(alone, drawn(2)))
    assert (second.record().states["tall"].clock, record.states["tall"].clock) == (2, 1)
    assert_same_bits(record.states["tall"].tensors, first.record().states["tall"].tensors)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Muon(momentum=1.0),
        lambda: Muon(dampening=0.1),
        lambda: Muon(steps=0),
        lambda: Muon(coefficients=((1.0, 2.0),)),
        lambda: AdamW(lr=-1.0),
        lambda: AdamW(betas=(0.9, 1.0)),
        lambda: ductile.Clip(norm=0.0),
    ],
)
def test_impossible_settings_are_refused(make):
    with pytest.raises(InputError):
        make()


@pytest.mark.parametrize("gram", [False, True])
def test_a_matrix_large_enough_for_banded_matmuls_equals_plain_iterations(gram):
    matrix = torch.randn(700, 401, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x = matrix.T / matrix.norm()
    for _ in range(5):
        square = x @ x.T
        x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
    assert_close({"x": orthogonalise(matrix, Muon(gram=gram))}, {"x": x.T}, 1e-11)
