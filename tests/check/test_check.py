import gc
import itertools
import re
import signal
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest

import ductile
from ductile.check.procedure import check
from ductile.check.recipes import settings_of
from ductile.check.runs import Runs
from ductile.check.scratch import Scratch
from ductile.launch.worker import quieten_libraries
from ductile.recipe.parser import read_recipe
from ductile.training.watchdog import Guard
from tests.check.plants import PLANTS, SPOILED, plant_for_good
from tests.objectives import jobs
from tests.support.jobs import DUCTILE, TORCHRUN, Job, run
from tests.support.runs import Lines


@pytest.fixture
def scratch(tmp_path):
    """It must be left empty."""
    (folder := tmp_path / "scratch").mkdir()
    yield folder
    assert not [path for path in folder.iterdir() if not path.name.startswith("torch")]


def _models():
    gc.collect()
    return sum(type(thing) is ductile.ShardedModel for thing in gc.get_objects())


def _check(group, folder, path=None, overrides=(), plant=None):
    quieten_libraries()
    reporter, before = Lines(), _models()
    with Scratch(str(folder)) as scratch, PLANTS[plant]():
        recipe = path and read_recipe(path, overrides)
        outcome = check(recipe, () if path else overrides, scratch.share(group), group, Guard(), reporter)
    assert _models() <= before, "a model is still in memory"
    return outcome, "\n".join(reporter.lines)


def test_the_built_in_models_pass(ranks, scratch):
    (outcome, said), (other, _) = ranks.run(2, _check, scratch)
    assert (outcome.code, other.code) == (0, 0)
    for name in ("dense", "mixture"):
        assert f"{name}: training 4 steps on 2 ranks, with a stop inside step 2." in said
        assert f"{name}: training again on 1 rank, without a stop, with recompute=true offload=none." in said
        assert f"{name}: the same bits on 2 ranks with a stop and 1 rank without." in said
        assert re.search(rf"{name}: [\d,]+ tokens/s, .* MFU [\d.]+% of .* \(a matmul measured here\)", said)


@pytest.mark.slow
def test_the_built_in_models_pass_on_context_ranks(ranks, scratch):
    outcome, said = ranks.run(4, _check, scratch, overrides=["layout.context=2"])[0]
    assert outcome.code == 0 and said.count("the same bits on 4 ranks with a stop and 2 ranks without.") == 2


def test_a_fault_that_depends_on_the_layout_is_named_by_its_tensor(ranks, runs, scratch):
    for outcome, _ in ranks.run(2, _check, scratch, runs.recipe, plant="layout"):
        assert outcome.code == 1
        assert f"2 ranks with a stop and 1 rank without, first in weights/{SPOILED} (" in outcome.message
    assert not (runs.folder / "run").exists()


@pytest.mark.parametrize("plant", ["selective", pytest.param("recompute", marks=pytest.mark.slow)])
def test_a_fault_in_a_level_is_found_unless_the_recipe_sets_the_levels(alone, runs, scratch, plant):
    for overrides, code in ((["recompute=auto"], 1), (["recompute=false"], 0)):
        assert _check(alone, scratch, runs.recipe, overrides, plant)[0].code == code


@pytest.mark.parametrize(
    ("asked", "chosen", "host_gb", "expected"),
    [
        ([], [], 100, "recompute=offload offload=all"),
        ([], [], 50, "None"),
        ([], ["offload=optimizer"], 100, "None"),
        (["recompute=true"], ["recompute=true"], 100, "recompute=true offload=all"),
        (["recompute=false", "offload=none"], [], 100, "None"),
    ],
)
def test_a_gpus_second_run_offloads_only_what_the_host_surely_holds(asked, chosen, host_gb, expected):
    """Two ranks had 20 GB each on their GPUs, and the second run has one."""
    runs = mock.Mock(recipe=settings_of(asked), fewer_ranks=1, **{"_group.world": 2, "_group.device.type": "cuda"})
    runs._job.recipe = settings_of(["recompute=false", "offload=none", *chosen])
    runs.stopped.lines, runs._room.host_usable = [{"peak_memory_mb": 20e3}], host_gb * 1e9
    assert str(Runs.other_levels(runs)) == expected


def test_logged_values_that_differ_fail_the_check_although_the_checkpoints_match(alone, runs, scratch, monkeypatch):
    steps = itertools.count(1)

    def step(record, metrics, _):  # The eighth line is the last of the second run.
        record.lines.append(metrics | {"grad_norm": -1.0} if next(steps) == 8 else metrics)

    monkeypatch.setattr("ductile.check.runs.Record.step", step)
    outcome, _ = _check(alone, scratch, runs.recipe)
    assert outcome.code == 1 and "first in the grad_norm of step 4 (" in outcome.message


def test_a_kernel_that_failed_its_trial_fails_the_check_although_the_bits_hold(alone, runs, scratch):
    outcome, said = _check(alone, scratch, runs.recipe, plant="kernel")
    assert (outcome.code, outcome.message) == (1, "the check failed: bad failed its trial")
    assert "kernel good: passed\n  kernel bad: FAILED" in said and "the same bits on 1 rank with a stop" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "overrides", "line"),
    [
        (1, ["exact=false"], "the bits are not compared"),
        (1, ["epochs=1", "batch={step_rows: 64, micro_rows: 64}"], "a stop after step 1, since step 2 has one"),
        (2, ["layout.replicas=2", "lora.rank=2", "quantize=nf4"], "on 2 ranks with a stop and 1 rank without"),
        (2, ["layout.replicas=2", "sums=float"], "on 2 ranks with a stop and 2 ranks without"),
        (4, ["layout.replicas=2"], "the same bits on 4 ranks with a stop and 2 ranks without"),
    ],
)
def test_a_recipe_is_tried_with_its_own_settings(ranks, runs, scratch, world, overrides, line):
    outcome, said = ranks.run(world, _check, scratch, runs.recipe, overrides)[0]
    assert outcome.code == 0 and line in said


@pytest.mark.parametrize(
    "name", ["dpo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("reward", "classify", "distill"))]
)
def test_an_objective_is_checked_whatever_it_evaluates(ranks, tmp_path, llama, scratch, name):
    recipe = jobs.Job(ranks, tmp_path, llama, jobs.CASES[name], llama).recipe
    overrides = "data.holdout=2", "early_stopping.patience=1", "checkpoint.keep_best=true", "logging.eval_every_steps=1"
    outcome, said = ranks.run(2, _check, scratch, recipe, overrides)[0]
    assert outcome.code == 0 and "the same bits on 2 ranks with a stop and 1 rank without" in said


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_gpu_ranks_pass_and_give_each_kernels_verdict(gpu_ranks, scratch, monkeypatch):
    monkeypatch.setattr(gpu_ranks, "deadline_seconds", 850)
    outcome, said = gpu_ranks.run(2, _check, scratch, None, ["batch={step_rows: 3, micro_rows: 1}"], "small")[0]
    assert outcome.code == 0, said
    assert "kernel rms_norm: passed" in said and said.count("the same bits") == 2
    assert said.count("Until then it has recompute=selective.") == said.count("recompute=offload offload=all") == 2


def _share_what_rank_1_cannot_see(group, folder):
    hidden = mock.patch("pathlib.Path.is_dir", lambda _: False) if group.rank else nullcontext()
    with Scratch(str(folder)) as scratch, hidden, pytest.raises(ductile.InputError) as caught:
        scratch.share(group)
    return str(caught.value)


def test_hosts_that_share_no_folder_are_told_to_give_one(ranks, scratch):
    for message in ranks.run(2, _share_what_rank_1_cannot_see, scratch):
        assert message.startswith("rank 1 does not see") and "give --folder" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.yaml"], "the recipe missing.yaml does not exist"),
        (["precison=fp32"], "Did you mean precision?"),
        (["--ranks", 0], "--ranks must be from 1"),
        (["--ranks", 3, "device=cpu", "layout.replicas=2"], "does not divide 3 ranks"),
        (["--ranks", 200, "device=cuda"], "need a GPU each"),
        (["--folder", "missing", "device=cpu"], "no folder can be made in missing"),
        (["--timeout", "soon"], "--timeout must be a time"),
        (["recipe.yaml", "data.train=missing.jsonl", "--ranks", 2], "missing.jsonl"),
    ],
)
def test_bad_input_gets_one_message(command, runs, scratch, monkeypatch, arguments, message):
    monkeypatch.chdir(runs.folder)
    code, _, err = command("check", "--folder", scratch, *arguments)
    assert (code, err.count("\n")) == (2, 1) and message in err


def _run(command, scratch, **options):
    return run(command, {"TMPDIR": str(scratch)}, **options)


@pytest.mark.slow
def test_the_command_passes_on_local_ranks(scratch):
    code, out, err = _run([*DUCTILE, "check", "device=cpu", "--ranks", 3], scratch, cold=True)
    assert (code, err, out.splitlines()[-1]) == (0, "", "The check passed.")
    assert "mixture: the same bits on 3 ranks with a stop and 2 ranks without." in out


@pytest.mark.slow
def test_the_command_passes_under_torchrun(scratch):
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "ductile", "check", "device=cpu"]
    code, out, err = _run(command, scratch)
    assert code == 0 and out.count("The check passed.") == 1, err


@pytest.mark.slow
def test_the_command_exits_1_and_names_the_tensor(runs, scratch):
    command = [*DUCTILE, "check", runs.recipe, "--ranks", 2]
    code, _, err = _run(command, scratch, plant=partial(plant_for_good, "layout"))
    assert (code, err.count("\n")) == (1, 1) and f"first in weights/{SPOILED}" in err


def test_a_signal_leaves_no_files(scratch):
    with Job([*DUCTILE, "check", "device=cpu", "--ranks", 2, "--folder", scratch]) as job:
        job.until(lambda: "dense: training" in job.out)
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 128 + signal.SIGTERM
