"""Mixtures with the GPU's kernels, on a real GPU or the simulated one."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import ductile
from ductile.kernels import choice
from ductile.kernels.experts import Gate
from ductile.kernels.trials import experts as trials
from ductile.kernels.trials.trial import Mismatch
from ductile.models.moe.routers import Routers
from ductile.nn.experts import routing_of
from ductile.parallel.experts.graph_runner import GraphRunner
from tests.support import moe, tiny
from tests.support.sharded import run_rounds, whole
from tests.support.toy import assert_close, assert_same_bits, gradient_sums, microbatches

ROWS = [row["input_ids"] for row in tiny.random_rows(4)]
UNEVEN = {"expert_degree": 3, "owners": [0, 1, 1, 5]}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {kind: str(tiny.save_mixture(folder / kind, kind, num_hidden_layers=1)) for kind in ("qwen3_moe", "gpt_oss")}


def sharded(group, folder, dtype, adaptation=None, **layout):
    opened = ductile.open_model(folder, dtype, **adaptation or {})
    model = ductile.shard(
        opened.module, group, weights=opened.weights, compute_dtype=dtype, storage_dtype=torch.float32, **layout
    )
    assert {name: fault for name, fault in model.kernels.items() if fault} == {}
    for name, piece in model.pieces.items():
        if name.endswith("lora_B"):
            piece.fill_(0.05)
    return model


def gradients_of(group, folder, dtype, adaptation, layout, kernel=True):
    """On three ranks, the last round has one that is idle after a forward pass, and one that runs nothing."""
    model = sharded(group, folder, dtype, adaptation, **layout)
    window, loss_of = ductile.Window(model), ductile.CausalLoss(model)
    trusted = choice.trusted[group.device.type] - (set() if kernel else {"experts_kernel", "sort_choices"})
    with (
        mock.patch.dict(choice.trusted, {group.device.type: trusted}),
        mock.patch.object(GraphRunner, "forward", autospec=True, side_effect=GraphRunner.forward) as slowly,
    ):
        rank, world = group.rank // model.grid.tensor, group.world // model.grid.tensor
        for row in range(rank, len(ROWS) + -len(ROWS) % world, world):
            torch.manual_seed(row)
            ids = torch.tensor([ROWS[row % len(ROWS)]])
            loss = loss_of(ids, ids) if row <= len(ROWS) else None
            window.backward(loss, count=ids.shape[1] - 1) if row < len(ROWS) else window.idle()
    assert slowly.called != kernel
    return whole(model, window.finish().pieces)


@pytest.mark.parametrize("kind", ["qwen3_moe", pytest.param("gpt_oss", marks=slow)])
def test_gradients_are_those_of_transformers_eager_experts(gpu_ranks, models, kind):
    expected = tiny.gradients(tiny.load_model(models[kind]), [{"input_ids": ids} for ids in ROWS])[1]
    assert_close(gpu_ranks.run(1, gradients_of, models[kind], torch.float32, {}, {})[0], expected, 2e-5)


@slow
@pytest.mark.parametrize(
    ("kind", "dtype", "adaptation"),
    [
        ("qwen3_moe", torch.bfloat16, {}),
        ("gpt_oss", torch.float32, {}),
        ("qwen3_moe", torch.bfloat16, {"quantize": "nf4", "lora": ductile.Lora(rank=3, dropout=0.2)}),
    ],
    ids=["bf16", "gpt-oss", "NF4 and LoRA"],
)
def test_any_owners_give_the_bits_of_one_rank(gpu_ranks, models, kind, dtype, adaptation):
    arguments = gradients_of, models[kind], dtype, adaptation
    (expected,) = gpu_ranks.run(1, *arguments, {})
    for world, layout in [(3, {}), (2, {"expert_degree": 2, "owners": [0, 4, 5], "recompute": True}), (3, UNEVEN)]:
        assert_same_bits(gpu_ranks.run(world, *arguments, layout)[0], expected)


@slow
def test_merged_sources_are_equal_to_rounding(gpu_ranks, models):
    arguments = gradients_of, models["qwen3_moe"], torch.float32, {}
    (expected,) = gpu_ranks.run(1, *arguments, {})
    for layout in ({}, UNEVEN):
        assert_close(gpu_ranks.run(3, *arguments, layout | {"exact": False})[0], expected, 1e-5)


@slow
def test_tensor_ranks_share_a_microbatchs_tokens(gpu_ranks, tmp_path):
    folder = str(tiny.save_mixture(tmp_path, "qwen3_moe", num_hidden_layers=1, num_key_value_heads=2))
    expected = tiny.gradients(tiny.load_model(folder), [{"input_ids": ids} for ids in ROWS])[1]
    for world, layout in [(2, {"tensor_degree": 2}), (4, {"tensor_degree": 2, "expert_degree": 2})]:
        assert_close(gpu_ranks.run(world, gradients_of, folder, torch.float32, {}, layout)[0], expected, 2e-5)


@slow
def test_packed_experts_that_start_inside_blocks_equal_their_own_code(gpu_ranks, models):
    adaptation = {"quantize": "nf4", "lora": ductile.Lora(rank=3, targets=("experts.up_proj", "experts.down_proj"))}
    arguments = gradients_of, models["gpt_oss"], torch.float32, adaptation
    (expected,) = gpu_ranks.run(1, *arguments, {}, False)
    assert_same_bits(gpu_ranks.run(3, *arguments, UNEVEN, False)[0], expected)
    assert_close(gpu_ranks.run(3, *arguments, UNEVEN)[0], expected, 2e-5)


def sums_of_the_users_own_experts(group, owners, batches):
    model = moe.shard(moe.mixture().eval(), group, owners)
    run_rounds(model, window := ductile.Window(model), batches)
    return whole(model, window.finish_sums().pieces)


@slow
def test_the_users_own_experts_run_their_own_code(gpu_ranks):
    batches = microbatches([3, 9, 7], uses=[[0, 1, 2], [1, 2], [0, 1, 2]])
    (expected,) = gpu_ranks.run(1, sums_of_the_users_own_experts, None, batches)
    assert_same_bits(gpu_ranks.run(2, sums_of_the_users_own_experts, [0, 3, 5], batches)[0], expected)
    assert_close(expected, gradient_sums(moe.mixture(moe.PlainExperts).eval(), batches)[0], 1e-5)


def with_a_bad_choice(group, folder, layout):
    model = sharded(group, folder, torch.float32, **layout)
    if group.rank == group.world - 1:
        (experts,) = filter(routing_of, model.module.modules())
        experts.register_forward_pre_hook(lambda _, args: (args[0], args[1] * 2, args[2]))
    ids = torch.tensor([ROWS[0]])
    with pytest.raises(ductile.InputError, match="the router of layer 0 chose an expert outside 0 to 4"):
        ductile.Window(model).backward(ductile.CausalLoss(model)(ids, ids), count=1)


@pytest.mark.parametrize(
    ("world", "layout"),
    [(1, {}), pytest.param(2, {"recompute": True}, marks=slow), pytest.param(3, UNEVEN, marks=slow)],
)
def test_a_router_that_chooses_no_expert_is_refused_on_all_ranks(gpu_ranks, models, world, layout):
    gpu_ranks.run(world, with_a_bad_choice, models["qwen3_moe"], layout)


def balance_of(group, folder):
    model = sharded(group, folder, torch.float32)
    routers, ids = Routers(model.module), torch.tensor([ROWS[0]])
    kept = torch.arange(ids.shape[1])[None] != 1
    with torch.no_grad(), routers.watch() as routes:
        ductile.CausalLoss(model)(ids, ids)
    tally = routers.tally(routes, kept)
    assert tally.device == group.device
    return tally.tolist(), routers.balance(routes, kept, tally).item()


def test_the_tally_and_the_balancing_loss_are_those_of_a_cpu(gpu_ranks, alone, tmp_path):
    folder = str(tiny.save_mixture(tmp_path, "qwen3_moe"))
    (tally, term), (expected_tally, expected_term) = gpu_ranks.run(1, balance_of, folder)[0], balance_of(alone, folder)
    assert tally == expected_tally and sum(tally) == 2 * 2 * (len(ROWS[0]) - 1)
    assert term == pytest.approx(expected_term, rel=1e-5)


def trial_of_a_kernel_that_merges_sources(group):
    from ductile.kernels.gpu import experts

    def merging(out, left, right, groups, stops, *rest, gradient=experts.gradient):
        gradient(out, left, right, replace(groups, merged=True), None, *rest)

    (trial,) = trials.trials(torch.bfloat16, 38, 22, trials.Form(), Gate(), trials.Form())
    with mock.patch.object(experts, "gradient", merging), pytest.raises(Mismatch, match="other sums"):
        trial.run(group.device, *trial.settings)


def test_the_trial_notices_sources_that_are_added_as_one_product(gpu_ranks):
    gpu_ranks.run(1, trial_of_a_kernel_that_merges_sources)
