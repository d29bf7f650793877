"""Reduction plans on an unsharded model. The usual plan has 4 ranks and 3 stages:

0. pairs take the weighted mean of a and b, in fp32;
1. the ranks across the pairs add those, where ranks 0 and 2 bring a and ranks 1 and 3 bring b;
2. all add the tied c, and rank 1 is not active.
"""

import copy
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from torch import nn

from ductile import (
    CoordinatorFailure,
    InputError,
    PeerFailure,
    ReductionFailure,
    ReductionPlan,
    ReductionProgress,
    Stage,
    StageFailure,
    StateError,
)
from ductile.state.schema import from_json, to_json
from tests.support.ranks import RankPool, cut_connections
from tests.support.toy import assert_same_bits

SHAPES = {"a": (7, 3), "b": (), "c": (5,), "d": (2,)}
WEIGHTS = [3, 0.25, 0, 5]


def module_of(rank, dtype=torch.bfloat16):
    module, generator = nn.Module(), torch.Generator().manual_seed(rank)
    for name, shape in SHAPES.items():
        module.register_parameter(name, nn.Parameter(torch.full(shape, rank, dtype=dtype)))
        module.get_parameter(name).grad = (torch.randn(shape, generator=generator) * 9**rank).to(dtype)
    module.tied, module.frozen = module.c, nn.Parameter(torch.zeros(1), requires_grad=False)
    module.register_buffer("count", torch.tensor(rank))
    return module


def gradients_of(module):
    return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}


def usual_stages(group, **options):
    return [
        Stage(group.split([[0, 1], [2, 3]], **options), ["a", "b"], "weighted_mean", fp32=True),
        Stage(group.split([[0, 2], [1, 3]], **options), ["ab"[group.rank % 2]], fp32=True),
        Stage(group.split([range(4)], **options), ["c", "tied"]),
    ]


def usual_shares(rank):
    return [WEIGHTS[rank], True, rank != 1]


def expected(rank, stages=3):
    given = [gradients_of(module_of(r)) for r in range(4)]
    means = [
        {name: (given[0][name].float() + given[1][name].float()) / 3.25 for name in "ab"},
        {name: given[3][name].float() / 5 for name in "ab"},
    ]
    name = "ab"[rank % 2]
    added = (given[0]["c"].float() + given[2]["c"].float() + given[3]["c"].float()).bfloat16()
    result = given[rank]
    for change in [means[rank // 2], {name: means[0][name] + means[1][name]}, {"c": added}][:stages]:
        result |= change
    return result


def unbroken(group):
    module = module_of(group.rank)
    plan = ReductionPlan(module, usual_stages(group), group)
    assert from_json(type(plan.contract), to_json(plan.contract)) == plan.contract
    progress = plan.run(usual_shares(group.rank))
    assert_same_bits(gradients_of(module), expected(group.rank, 0))
    progress.assign(module)
    assert torch.equal(module.a.grad, progress.gradients["a"].bfloat16())
    return dict(progress.gradients), progress.totals


def test_stages_on_their_own_groups_and_parameters_add_in_fp32_in_rank_order(ranks):
    for rank, (gradients, totals) in enumerate(ranks.run(4, unbroken)):
        assert_same_bits(gradients, expected(rank))
        assert totals == ([3.25, 5][rank // 2], 2, 3)


class Faulty:
    """Fails once, at a group's n-th collective: before it begins, or once the others have had their part of it."""

    def __init__(self, group, at, after):
        self.group, self.left, self.after = copy.copy(group), at, after
        for name in ("gather", "all_to_all", "all_gather"):
            setattr(self.group, name, self._wrap(getattr(group, name)))

    def _wrap(self, collective):
        def run(*arguments):
            self.left -= 1
            if self.left == -1 and not self.after:
                raise ConnectionError("the link is down")
            result = collective(*arguments)
            if self.left == -1:
                getattr(result, "wait", int)()
                raise ConnectionError("the link is down")
            return result

        return run


class Failing(Stage):
    def reduce(self, gradients, share, schema):
        super().reduce(gradients, share, schema)
        raise RuntimeError("after the stage")


def hanging_up_on_failure(stage):
    """Its peers then fail at once, as they would after their timeout."""

    def reduce(*arguments, plain=stage.reduce):
        try:
            return plain(*arguments)
        except Exception:
            cut_connections(stage.group)
            raise

    stage.reduce = reduce


def with_a_fault(group, victim, stage, when, timeout=None):
    """The failure, and the result of resuming on new connections. With `timeout`, the others sit that out."""
    module, stages = module_of(group.rank), usual_stages(group)
    if when != "after":
        group.gather(None)
        stages[stage] = usual_stages(group, label=f"{victim} {stage} {when}", timeout=timeout)[stage]
    if group.rank == victim and when == "after":
        stages[stage].__class__ = Failing
    elif group.rank == victim:
        stages[stage].group = Faulty(stages[stage].group, {"before": 0, "inside": 1}[when], when == "inside").group
        if when == "before":
            stages[stage].reduce = lambda *_: 1 / 0
    if when != "after" and not timeout:
        hanging_up_on_failure(stages[stage])
    with pytest.raises(ReductionFailure) as caught:
        ReductionPlan(module, stages, group).run(usual_shares(group.rank))
    failure = caught.value
    assert_same_bits(dict(failure.progress.gradients), expected(group.rank, stage))
    assert failure.progress.totals == ([3.25, 5][group.rank // 2], 2)[:stage]
    if group.rank == victim or when == "after":
        assert type(failure) is (StageFailure if group.rank == victim else PeerFailure)
        assert group.rank == victim or (failure.rank, failure.message) == (
            victim,
            f"stage {stage} failed: after the stage",
        )
    done = ReductionPlan(module, usual_stages(group), group).resume(failure.progress)
    assert_same_bits(dict(done.gradients), expected(group.rank))
    return done.totals


@pytest.mark.parametrize(
    ("stage", "when"),
    [
        pytest.param(stage, when, marks=[pytest.mark.slow] * (stage != 1 and when != "after"))
        for stage in range(3)
        for when in ("before", "inside", "after")
    ],
)
def test_a_fault_on_any_rank_leaves_an_exact_boundary_that_resumes_to_the_unbroken_bits(ranks, stage, when):
    for victim in range(4):
        assert ranks.run(4, with_a_fault, victim, stage, when)[0] == (3.25, 2, 3)


def test_a_rank_that_drops_out_silently_is_noticed_when_the_stages_own_timeout_ends(ranks):
    assert ranks.run(4, with_a_fault, 2, 1, "before", timedelta(seconds=2))[0] == (3.25, 2, 3)


def with_a_coordinator_fault(group, victims, exchange):
    """Each rank that does not finish resumes at once. Only at the very end must those that finished resume too."""
    module = module_of(group.rank)
    coordinator = Faulty(group, exchange, True).group if group.rank in victims else group
    plan = ReductionPlan(module, usual_stages(group), coordinator)
    try:
        progress = plan.run(usual_shares(group.rank))
        assert group.rank not in victims
        progress = plan.resume(progress) if exchange == 5 else progress
    except CoordinatorFailure as failure:
        assert group.rank in victims
        assert_same_bits(dict(failure.progress.gradients), expected(group.rank, exchange // 2))
        progress = plan.resume(failure.progress)
    assert_same_bits(dict(progress.gradients), expected(group.rank))
    return progress.totals


def with_coordinator_faults(group, cases, exchange):
    return [with_a_coordinator_fault(group, victims, exchange) for victims in cases]


@pytest.mark.parametrize("exchange", range(6))
def test_a_coordinator_fault_on_all_ranks_or_on_some_applies_no_sum_twice(ranks, exchange):
    # An outcome, which is an odd exchange, is what can leave the ranks a stage apart.
    cases = [range(4), *([[0], [1], [2], [3], [0, 3]] if exchange % 2 else [])]
    assert ranks.run(4, with_coordinator_faults, cases, exchange)[3] == [(5, 2, 3)] * len(cases)


def stop_apart(group, folder):
    """Rank 2 misses the outcome of stage 1, and then the others lose it."""
    fault = Faulty(group, 3, True) if group.rank == 2 else Faulty(group, 4, False)
    with pytest.raises(CoordinatorFailure) as caught:
        ReductionPlan(module_of(group.rank), usual_stages(group), fault.group).run(usual_shares(group.rank))
    caught.value.progress.to("cpu").save(folder / f"{group.rank}")
    return caught.value.progress.position


def resume_from_files(group, folder):
    module = module_of(9)
    with pytest.raises(StateError, match="the model's a: the shape and dtype differs"):
        ReductionProgress.load(folder / f"{group.rank}", module_of(9, torch.float32))
    progress = ReductionProgress.load(folder / f"{group.rank}", module)
    return dict(ReductionPlan(module, usual_stages(group), group).resume(progress).gradients)


def test_ranks_a_stage_apart_resume_from_files_in_new_processes(ranks, tmp_path):
    assert ranks.run(4, stop_apart, tmp_path) == [2, 2, 1, 2]
    fresh = RankPool()
    try:
        for rank, gradients in enumerate(fresh.run(4, resume_from_files, tmp_path)):
            assert_same_bits(gradients, expected(rank))
    finally:
        fresh.close()


def one_stage(group, shares, change=None, names=("a", "b"), **options):
    """Gives the failure, or the gradients and the total."""
    module = module_of(group.rank)
    if change:
        change(module, group.rank)
    options = {key: value[group.rank] if isinstance(value, list) else value for key, value in options.items()}
    plan = ReductionPlan(module, [Stage(group, names, **options)], group)
    try:
        progress = plan.run(shares[group.rank])
    except ReductionFailure as failure:
        assert failure.progress.position == 0 and failure.progress.gradients.keys() == gradients_of(module).keys()
        return f"{type(failure).__name__}: {failure}"
    return dict(progress.gradients), progress.totals[0]


def drop(module, rank):
    """Nobody has b, rank 1 lacks a, and rank 2 has NaN."""
    module.b.grad = None
    module.a.grad = [module.a.grad, None, module.a.grad * torch.nan][rank]


def reshape(module, rank):
    module.a = nn.Parameter(torch.zeros(21, dtype=torch.bfloat16)) if rank == 2 else module.a


def widen(module, rank):
    module.a.grad_dtype = None
    module.a.grad = module.a.grad.float()


def test_the_zero_policy_idle_ranks_and_totals_of_zero(ranks):
    a = [module_of(rank).a.grad for rank in range(3)]
    for rank, (gradients, total) in enumerate(ranks.run(3, one_stage, [[True], [True], [False]], drop, missing="zero")):
        assert_same_bits(gradients, {"a": a[0], "c": module_of(rank).c.grad, "d": module_of(rank).d.grad})
        assert total == 2
    assert [(sorted(g), total) for g, total in ranks.run(3, one_stage, [[False]] * 3)] == [(["c", "d"], 0)] * 3
    gradients, total = ranks.run(3, one_stage, [[2**60], [torch.tensor(1)], [0]], mode="weighted_mean")[0]
    assert total == 2**60 + 1 and torch.equal(gradients["a"], ((a[0].float() + a[1].float()) / 2**60).bfloat16())
    gradients, _ = ranks.run(3, one_stage, [[True]] * 3, widen, fp32=True)[0]
    assert torch.equal(gradients["a"], a[0].float() + a[1].float() + a[2].float())


@pytest.mark.parametrize(
    ("shares", "options", "message"),
    [
        ([[True]] * 3, {"change": drop, "names": ["a"]}, "StageFailure: stage 0 failed: on rank 1: a has no gradient"),
        ([[0]] * 3, {"mode": "weighted_mean"}, "StageFailure: stage 0 failed: the stage's weights add up to 0"),
        ([[True]] * 3, {"change": widen}, "StageFailure: stage 0 failed: the gradient of a is torch.float32"),
        ([[True]] * 3, {"missing": ["zero", "zero", "error"]}, "StageFailure: stage 0 failed: ranks 0 and 2 disagree"),
        (
            [[True], [1], [True]],
            {"mode": ["sum", "weighted_mean", "sum"]},
            "StageFailure: stage 0 failed: ranks 0 and 1",
        ),
        ([[True]] * 3, {"change": reshape, "missing": "zero"}, "StageFailure: stage 0 failed: ranks 0 and 2 disagree"),
        ([[True], [], [1]], {}, "PeerFailure: on rank 1: there are 0 contributions for 1 stages"),
        ([[True], [True], [1]], {}, "PeerFailure: on rank 2: stage 0 is a sum, and takes True or False, not 1"),
        ([[1], [-1.0], [True]], {"mode": "weighted_mean"}, "PeerFailure: on rank 1: stage 0 is a mean"),
        ([[torch.nan], [1], [1]], {"mode": "weighted_mean"}, "PeerFailure: on rank 0: stage 0 is a mean"),
    ],
)
def test_a_stage_that_cannot_run_fails_on_all_ranks(ranks, shares, options, message):
    assert [result[: len(message)] for result in ranks.run(3, one_stage, shares, **options)] == [message] * 3


def mismatches(group):
    module, stage = module_of(group.rank), Stage(group, ["a"])
    plan, odd = ReductionPlan(module, [stage] * 3, group), group.rank == 1
    done = plan.run([True] * 3)
    start = replace(done, totals=(), previous=None)
    other = ReductionPlan(module, [stage, stage, Stage(group, ["b"])], group)
    both_fail = ReductionPlan(module, [Failing(group, ["a"])], Faulty(group, 1, True).group)
    attempts = [
        lambda: ReductionPlan(module, [stage] * (1 + odd), group).run([True] * (1 + odd)),
        lambda: plan.resume(done if odd else start),
        lambda: plan.resume(replace(done, totals=(2,), previous=None) if odd else start),
        lambda: (other if odd else plan).resume(start),
        lambda: plan.resume(replace(start, schema=start.schema[:-1]) if odd else start),
        lambda: plan.run([True] * 3, {"frozen": torch.zeros(1)} if odd else None),
        lambda: both_fail.run([True]),
    ]
    lines = []
    for attempt in attempts:
        with pytest.raises(ReductionFailure) as caught:
            attempt()
        lines.append(f"{caught.typename}: {caught.value}")
    return lines


def test_wrong_plans_models_and_positions_are_named_on_all_ranks(ranks):
    first, second = ranks.run(2, mismatches)
    starts = [
        "CoordinatorFailure: the ranks' plans have [1, 2] stages",
        "CoordinatorFailure: the positions [0, 3] cannot be reconciled",
        "CoordinatorFailure: the positions [0, 1] cannot be reconciled",
        "PeerFailure: on rank 1: the progress and the plan: the schema of stage 2 differs",
        "PeerFailure: on rank 1: the model's d:",
        "PeerFailure: on rank 1: frozen is not the floating gradient of a trainable parameter",
        "CoordinatorFailure: the ranks could not exchange their outcome",
    ]
    assert first == second and [line[: len(start)] for line, start in zip(first, starts, strict=True)] == starts


def test_an_invalid_plan_or_contract_is_refused(alone):
    module = module_of(0)
    for names, message in [(["a", "a"], "listed twice"), (["frozen"], "no trainable parameter"), (["aa"], "mean a")]:
        with pytest.raises(InputError, match=message):
            ReductionPlan(module, [Stage(alone, names)], alone)
    contract = ReductionPlan(module, [Stage(alone, ["a"])], alone).contract
    with pytest.raises(StateError, match="the coordinator: rank 1 is not one of a world of 1"):
        replace(contract, rank=1).check()
    with pytest.raises(StateError, match="stage 0 has 2 ranks, and the coordinator only 1"):
        replace(contract, stages=(replace(contract.stages[0], world=2),)).check()


class OverMessages(Stage):
    """A user's stage on a transport of its own: the largest magnitude, sent as JSON."""

    def reduce(self, gradients, share, schema):
        values = self.group.gather({name: gradient.tolist() for name, gradient in gradients.items()})
        return {name: torch.tensor([v[name] for v in values]).abs().amax(dim=0) for name, _, _ in schema}, len(values)


def own_stage_after_a_copy(group):
    module = module_of(group.rank, torch.float32)
    stages = [Stage(group, ["a", "c"]), OverMessages(group.background, ["b"])]
    stages[0].copy_from(1, module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ductile.parallel.replicas.stage._BATCH_ELEMENTS", 8)
        gradients = ReductionPlan(module, stages, group).run([True, True]).gradients
    return dict(gradients), [module.a[0, 0].item(), module.b.item(), module.count.item()]


def test_a_users_own_stage_copying_from_a_root_and_tensors_cut_over_several_collectives(ranks):
    given = [gradients_of(module_of(rank, torch.float32)) for rank in range(2)]
    sums = {name: given[0][name] + given[1][name] for name in "ac"} | {"b": max(g["b"].abs() for g in given)}
    for rank, (gradients, weights) in enumerate(ranks.run(2, own_stage_after_a_copy)):
        assert_same_bits(gradients, given[rank] | sums)
        assert weights == [1, rank, 1]


def going_on_too_early(group):
    """Rank 1 misses the last outcome, and rank 0 begins the next step without asking."""
    plan = ReductionPlan(module_of(0), [Stage(group, ["a"])], Faulty(group, 1, True).group if group.rank else group)
    try:
        plan.run([True])
        plan.run([True])
    except CoordinatorFailure as failure:
        if group.rank:
            with pytest.raises(CoordinatorFailure) as caught:
                plan.resume(failure.progress)
        return str(caught.value if group.rank else failure)


def test_two_steps_gradients_are_never_added_to_each_other(ranks):
    assert all("went on to another reduction" in said for said in ranks.run(2, going_on_too_early))
