"""With fixed sums, a run has the same bytes on any number of replicas."""

import os
from unittest import mock

import pytest

import ductile
from ductile import InputError
from ductile.launch import worker
from ductile.recipe.parser import read_layout, read_recipe
from ductile.run.resharding import layout_for_reshard
from ductile.training.job import Request
from tests.support import tiny
from tests.support.jobs import TORCHRUN, Job
from tests.support.runs import HEADS, Lines, Runs, assert_same_run, slow_except, train_here

FIXED = "sums=fixed", "steps=3", "batch.step_rows=7"
KINDS = {
    "dense": (),
    "mixture": ("optimizer.name=muon", "moe.balance_loss=0.1"),
    "mixture in bf16": ("precision=bf16", "optimizer.name=muon", "moe.balance_loss=0.1"),
    "mixture with lora": ("precision=bf16", "lora={rank: 3, targets: all, dropout: 0.1}", "quantize=nf4"),
    "dense in fp16": ("precision=fp16",),
}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny.save_mixture(tmp_path_factory.mktemp("mixture"), "qwen3_moe", attention_dropout=0.1, **HEADS)


def layout(replicas, size=1, kind="dense"):
    """The rank count, and the override."""
    return replicas * size, f"layout={{replicas: {replicas}, expert: {size if 'mixture' in kind else 1}}}"


@pytest.mark.parametrize(("kind",), slow_except([("dense",), ("mixture in bf16",)], zip(KINDS)))
def test_the_count_may_change_inside_a_window_online_and_by_resharding(ranks, tmp_path, llama, mixture, kind):
    runs, settings = Runs(ranks, tmp_path, mixture if "mixture" in kind else llama), (*FIXED, *KINDS[kind])
    runs.train("unbroken", *layout(1), *settings, stop=12)
    runs.train("moved", *layout(3, 1, kind), *settings, stop=4)
    said = runs.train("moved", *layout(2, 2, kind), *settings, stop=8)
    assert ductile.diff(tmp_path / "moved", tmp_path / "unbroken") == []
    world, keys = layout(3, 1, kind)
    ownership, replicas = layout_for_reshard(read_layout([keys]), world, tmp_path / "moved")
    ductile.reshard(tmp_path / "moved", tmp_path / "three", world, ownership=ownership, replicas=replicas)
    said += runs.train("resharded", world, keys, *settings, f"checkpoint.resume_from={tmp_path / 'three'}")
    said += runs.train("moved", *layout(1, 2, kind), *settings)
    runs.train("unbroken", *layout(1), *settings)
    assert "rounding" not in said
    assert_same_run(runs, "moved")
    assert ductile.diff(tmp_path / "resharded", tmp_path / "unbroken") == []
    assert runs.metrics("resharded")[-2:] == runs.metrics("unbroken")[-2:]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_one_two_and_three_replicas_of_one_and_two_ranks_give_one_set_of_bytes(ranks, tmp_path, llama, mixture, kind):
    runs, settings = Runs(ranks, tmp_path, mixture if "mixture" in kind else llama), (*FIXED, *KINDS[kind])
    runs.train("unbroken", *layout(1), *settings)
    for replicas, size in [(1, 2), (2, 1), (2, 2), (3, 1), (3, 2)]:
        runs.train(f"{replicas} of {size}", *layout(replicas, size, kind), *settings)
        assert_same_run(runs, f"{replicas} of {size}")


def test_rows_of_very_different_weights_need_no_second_pass_and_train_as_with_floats(ranks, tmp_path, llama):
    rows = [
        {"input_ids": row["input_ids"], "weight": 1e6 if n % 5 == 3 else 1e-6}
        for n, row in enumerate(tiny.random_rows(12))
    ]
    runs, settings = Runs(ranks, tmp_path, llama, rows), ("steps=6", "batch.step_rows=2", "data.shuffle=false")
    assert "again" not in runs.train("fixed", *layout(2), *settings)
    runs.train("float", *layout(1), *settings)
    assert max(weights := [line["weight"] for line in runs.metrics("float")]) > 1e11 * min(weights)
    for ours, theirs in zip(runs.metrics("fixed"), runs.metrics("float"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)


class Scaled(ductile.Objective):
    """The next-token loss times a factor, which for rows that start with the token 1 is 1e9 times as large."""

    def __init__(self, factor):
        self.factor = factor

    def loss(self, batch, model):
        factor = self.factor * (1e9 if batch.input_ids[0, 0] == 1 else 1)
        return ductile.Loss(model.cross_entropy(batch)[0] * factor, batch.weight)


def train_scaled(group, recipe, factor, overrides, stop=None):
    worker.train(Request(read_recipe(recipe, overrides), stop), group, lines := Lines(), objective=Scaled(factor))
    return "\n".join(lines.lines)


@pytest.mark.parametrize(("factor", "repeated"), [(1.0, [2, 3]), pytest.param(1e-15, [1, 2], marks=pytest.mark.slow)])
def test_a_step_that_misses_its_grid_runs_again_with_the_same_bytes_on_any_layout(
    ranks, tmp_path, llama, factor, repeated
):
    rows = [{"input_ids": [1 if n == 4 else 2, *row["input_ids"]]} for n, row in enumerate(tiny.random_rows(9))]
    runs = Runs(ranks, tmp_path, llama, rows)

    def train(name, world, keys, sums="fixed", stop=None):
        overrides = (
            keys,
            f"output={tmp_path / name}",
            f"sums={sums}",
            "steps=3",
            "batch.step_rows=3",
            "data.shuffle=false",
        )
        return ranks.run(world, train_scaled, runs.recipe, factor, overrides, stop)[0]

    said = train("unbroken", *layout(1))
    assert [step for step in (1, 2, 3) if f"step {step} runs again" in said] == repeated
    train("moved", *layout(2), stop=5)
    train("moved", *layout(3))
    assert_same_run(runs, "moved")
    train("float", *layout(1), "float")
    norms = [[line["grad_norm"] for line in runs.metrics(name)] for name in ("moved", "float")]
    # A step that does not run again keeps the grid of the one before, and is exact in proportion to that one's size.
    assert norms[0] == pytest.approx(norms[1], rel=1e-3, abs=0 if 3 in repeated else 1e-11 * norms[1][1])


def test_a_skipped_step_keeps_the_bytes_also_if_it_was_saved_half_way(ranks, tmp_path, llama):
    rows = [
        {"input_ids": row["input_ids"], "weight": 1e7 if n == 3 else 1.0} for n, row in enumerate(tiny.random_rows(9))
    ]
    runs = Runs(ranks, tmp_path, llama, rows)
    settings = "sums=fixed", "precision=fp16", "steps=3", "batch.step_rows=3", "data.shuffle=false"
    runs.train("unbroken", *layout(1), *settings)
    assert [bool(line.get("skipped")) for line in runs.metrics("unbroken")] == [False, True, False]
    runs.train("moved", *layout(2), *settings, stop=4)
    runs.train("moved", *layout(3), *settings)
    assert_same_run(runs, "moved")
    assert ductile.diff(tmp_path / "moved", tmp_path / "unbroken") == []


def sums_of(runs, name):
    checkpoint = ductile.Checkpoint(runs.folder / name)
    return checkpoint.extra["about"]["recipe"]["sums"], checkpoint.manifest.version


def test_auto_is_settled_at_the_first_start_and_a_float_run_may_change_to_fixed(runs):
    runs.train("replicated", *layout(2), stop=1)
    runs.train("replicated", *layout(1), stop=1)
    assert sums_of(runs, "replicated") == ("fixed", 2)
    with pytest.raises(InputError, match="sums was fixed and is now float"):
        runs.train("replicated", *layout(1), "sums=float")

    runs.train("run", *layout(1), stop=1)
    assert "only to rounding: layout.replicas was 1 and is now 2" in runs.train("run", *layout(2), stop=1)
    assert sums_of(runs, "run") == ("float", 1)
    said = runs.train("run", *layout(2), "sums=fixed", stop=1)
    assert "sums was float and is now fixed" in said and "The open step is finished with float sums" in said
    assert sums_of(runs, "run") == ("fixed", 1)
    runs.train("run", *layout(2), stop=4)
    assert sums_of(runs, "run") == ("fixed", 2)


def test_a_run_that_asks_for_replicas_has_fixed_sums_even_if_its_first_job_has_room_for_only_one(runs):
    torchrun = *TORCHRUN, "--standalone", "--nproc-per-node=1", "--max-restarts=1"
    command = *torchrun, "-m", "ductile", "train", runs.recipe, "layout.replicas=2", "--stop-after-microbatches=1"
    with Job(command, runs.folder / "run") as job:
        assert job.wait() == 0, job.err
    assert "layout.replicas is 1" in job.out and sums_of(runs, "run") == ("fixed", 2)


def on_hosts(group, hosts, recipe, overrides, memory=1e12, **request):
    with (
        mock.patch.dict(os.environ, GROUP_RANK=str(hosts[group.rank])),
        mock.patch("ductile.launch.elastic.rank_memory", return_value=memory),
    ):
        return train_here(group, recipe, overrides, **request)


def test_auto_replicas_follow_the_hosts_at_every_start(runs):
    def train(hosts, stop, **options):
        overrides = f"output={runs.folder / 'moved'}", "layout.replicas=auto", "steps=2"
        return runs.ranks.run(len(hosts), on_hosts, hosts, runs.recipe, overrides, microbatches=stop, **options)[0]

    assert "1 replica of 2 ranks" in train([0, 0], 2)
    assert "3 replicas of 1 rank" in train([0, 1, 2], 5)
    state = 20 * sum(tensor.numel() for tensor in runs.tensors("moved", "weights/").values())
    assert "2 replicas of 2 ranks" in train([0, 1, 2, 3], None, memory=1.5 * state)
    runs.train("unbroken", 1, "sums=fixed", "steps=2")
    assert_same_run(runs, "moved")
