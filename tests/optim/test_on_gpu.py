"""The optimizer's step on a GPU: a real one if there is one, and otherwise the simulated one."""

import math

import pytest
import torch

import ductile
from ductile import AdamW, Clip, Muon, NonFiniteError, Optimizer, Role
from ductile.kernels import choice
from ductile.optim import muon_plan, newton_schulz
from tests.gpu import simulated
from tests.optim import references
from tests.support.sharded import as_gradients, bag, piece_of, whole_state
from tests.support.toy import assert_close, assert_same_bits

SHAPES = {"matrix": (101, 47), "vector": (2,), "empty": (0, 4)}
STEP_KERNELS = {"largest_magnitudes", "sum_squares", "adamw"}
MUON_KERNELS = {"move_momentum", "apply_updates", "batched_matmul", "normalise_batch"}


def drawn(seed, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


STEPS = [{"matrix": drawn(1)["matrix"]}, drawn(2)]


def train(group, start, steps, kernels=STEP_KERNELS, patches=(), **options):
    """With no `kernels`, by the plain forms. Gives the state with the last gradients, and the norms."""
    model = bag(group, start)
    optimizer = Optimizer(model, **options)
    assert kernels <= choice.trusted[group.device.type]
    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in patches:
            patch.setattr({"plan": muon_plan, "iteration": newton_schulz}[module], name, value)
        if not kernels:
            patch.setitem(choice.trusted, group.device.type, set())
        norms = [optimizer.step(last := as_gradients(group, gradients)) for gradients in steps]
    clipped = {f"gradient/{name}": model.full_tensor(name, piece).cpu() for name, piece in last.pieces.items()}
    return whole_state(model, optimizer) | clipped, norms


def test_adamw_and_clipping_in_place_equal_torchs(gpu_ranks):
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}
    clip = Clip(0.5, 30.0, 20.0)
    state, norms = gpu_ranks.run(2, train, drawn(0), STEPS, adamw=AdamW(**settings), clip=clip)[0]
    gradients = {}

    def clipping(parameters):
        references.CLIPS[clip](parameters)
        gradients.update({f"gradient/{name}": p.grad for name, p in zip(SHAPES, parameters, strict=True)})

    assert_close(state, references.torch_adamw(STEPS, drawn(0), clipping, **settings) | gradients, 1e-6)
    assert norms[0] == pytest.approx(STEPS[0]["matrix"].double().norm().item(), 1e-8)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        pytest.param(torch.bfloat16, {"adamw": AdamW(0.1, weight_decay=0.1, cautious=True)}, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, {"masters": False}, marks=pytest.mark.slow),
    ],
)
def test_adamw_has_the_same_bits_on_any_rank_count_with_kernels_or_without(gpu_ranks, dtype, options):
    start = {name: tensor.to(dtype) for name, tensor in drawn(0).items()}
    options = {"adamw": AdamW(0.1, weight_decay=0.1), "clip": 1.0} | options
    expected, norms = gpu_ranks.run(1, train, start, STEPS, **options)[0]
    for world, kernels in [(2, STEP_KERNELS), (3, STEP_KERNELS), (3, set())]:
        state, other_norms = gpu_ranks.run(world, train, start, STEPS, kernels, **options)[-1]
        assert_same_bits(state, expected)
        assert other_norms == norms


def refused(group):
    model = bag(group, drawn(0))
    optimizer = Optimizer(model, AdamW(0.1, weight_decay=0.1), clip=Clip(value=0.1, norm=1.0))
    optimizer.step(as_gradients(group, drawn(1)))
    before, gradients = whole_state(model, optimizer), as_gradients(group, drawn(2))
    gradients.pieces["vector"][0] = math.nan if group.rank else 0.0
    with pytest.raises(NonFiniteError, match="vector holds an infinity or a NaN"):
        optimizer.step(gradients)
    assert_same_bits(whole_state(model, optimizer), before)
    assert torch.equal(gradients.pieces["matrix"].cpu(), piece_of(drawn(2)["matrix"], group.rank, group.world))


def test_a_nan_on_one_rank_stops_all_with_nothing_changed(gpu_ranks):
    gpu_ranks.run(2, refused)


# On 3 ranks, "tiny" leaves the last with no slots, and experts straddle ranks.
MATRICES = {"tall": (9, 8), "tiny": (1, 2), "experts": (2, 22, 38), "fused": (2, 38, 44)}
ROLES = {name: references.STACK_ROLES.get(name, Role("muon")) for name in MATRICES}


def train_by_muon(ranks, world, muon, kernels=MUON_KERNELS, patches=()):
    arguments = drawn(0, MATRICES), [drawn(1, MATRICES)], kernels, patches
    return ranks.run(world, train, *arguments, muon=muon, roles=ROLES, clip=1.0)[-1][0]


@pytest.mark.parametrize(
    ("settings", "patches", "tolerance"),
    [
        ({}, (), 0.03),
        pytest.param({"dtype": torch.float32, "gram": True}, (), 1e-4, marks=pytest.mark.slow),
        pytest.param({"dtype": torch.float32}, [("iteration", "_LARGE_SIDE", 11)], 1e-4, marks=pytest.mark.slow),
    ],
)
def test_muon_equals_the_fp64_whole_matrix_reference(gpu_ranks, settings, patches, tolerance):
    muon = Muon(0.5, 0.2, steps=3, scaling="shape", **settings)
    state = train_by_muon(gpu_ranks, 2, muon, patches=patches)
    for name, gradient in drawn(1, MATRICES).items():
        change = drawn(0, MATRICES)[name].double() * 0.9 - state[name]
        for ours, g in zip(*(references.matrices_of(name, t) for t in (change, gradient.double())), strict=True):
            expected = 0.5 * math.sqrt(max(1, len(g) / g.shape[1])) * references.newton_schulz(g, muon.coefficients, 3)
            assert_close({name: ours}, {name: expected}, tolerance)


@pytest.mark.parametrize(
    ("muon", "kernels"),
    [
        (Muon(0.1, 0.1, steps=1), MUON_KERNELS),
        (Muon(0.1, 0.1, gram=True), set()),
        pytest.param(Muon(0.1, 0.1, cautious=True, gram=True, form="sgd"), MUON_KERNELS, marks=pytest.mark.slow),
    ],
)
def test_muon_has_the_same_bits_in_whatever_batches_the_ranks_get(gpu_ranks, muon, kernels):
    expected = train_by_muon(gpu_ranks, 1, muon, kernels)
    assert_same_bits(train_by_muon(gpu_ranks, 2, muon, kernels), expected)
    # With the smallest exchanges, some ranks have nothing to send or to orthogonalise.
    assert_same_bits(train_by_muon(gpu_ranks, 3, muon, kernels, [("plan", "GPU_EXCHANGE_ELEMENTS", 1)]), expected)


def costs_of_two_steps(group, shapes, **options):
    model = bag(group, drawn(0, shapes))
    window, optimizer, costs = ductile.Window(model), Optimizer(model, clip=1.0, **options), []
    for _ in range(2):
        window.add(as_gradients(group, drawn(1, shapes)).pieces, count=3)
        with simulated.only_counting(), simulated.counting() as counts:
            optimizer.step(window.finish())
        costs.append((counts.launches, counts.syncs))
    return costs


def test_a_steps_launches_do_not_grow_with_the_number_of_tensors(simulated_ranks):
    few, many = (simulated_ranks.run(2, costs_of_two_steps, {f"w{i}": (5,) for i in range(n)})[0] for n in (1, 12))
    assert few == many
    assert all(launches <= 20 and syncs == 1 for launches, syncs in many)


def test_muons_launches_do_not_grow_with_the_number_of_experts(simulated_ranks):
    options = {"muon": Muon(steps=1), "roles": {"experts": Role("muon", stack=True, parts=2)}}
    few, many = (simulated_ranks.run(2, costs_of_two_steps, {"experts": (n, 8, 6)}, **options)[0] for n in (3, 17))
    assert few == many
    assert [syncs for _, syncs in many] == [1, 1]
