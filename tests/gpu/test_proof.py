"""A GPU kernel is used only if it passes its trials on every rank."""

import logging
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import ductile
from ductile.kernels import choice
from ductile.kernels.layers import swiglu
from ductile.kernels.trials import layers, proof
from ductile.kernels.trials.trial import Trial
from tests.support.runs import Runs, train_here
from tests.support.toy import assert_same_bits


def wrong_forward(kernel, *inputs):
    return kernel(*inputs) * 1.1


def wrong_backward(kernel, *inputs):
    out = kernel(*inputs)
    return out.detach() + (out - out.detach()) * 1.1


def leaning_on_neighbours(kernel, *inputs):
    return kernel(*inputs) * (1 + len(inputs[0]) % 5 * 2**-20)


def unsteady(kernel, *inputs):
    return kernel(*inputs) * (1 + torch.rand(()).item() * 2**-18)


def not_building(kernel, *inputs):
    raise RuntimeError("at 3:8:\nout of resource: shared memory")


@contextmanager
def spoiled(group, fault):
    """The last rank's SwiGLU kernel has this fault. Yields the lines that are logged."""
    on, lines, handler = choice.Operation.on, [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())

    def faulty(operation, device_type):
        kernel = on(operation, device_type)
        return (lambda *x: fault(kernel, *x)) if operation is swiglu and group.rank == group.world - 1 else kernel

    with (
        mock.patch.object(choice.Operation, "on", faulty),
        mock.patch.object(logging.getLogger("ductile"), "handlers", [handler]),
        mock.patch.object(proof, "_fault", forgetting(proof._fault)),
    ):
        yield lines


def forgetting(cached):
    """Only SwiGLU's trial runs again."""
    return lambda trial, device: (cached.__wrapped__ if trial.kernel == "swiglu" else cached)(trial, device)


def prove_with(group, fault):
    with spoiled(group, fault) as lines:
        faults = proof.prove(layers.trials(torch.float32, []), group)
    return faults, swiglu.kernel(torch.ones(2, 2, device=group.device)) is NotImplemented, lines


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (wrong_forward, "failed its trial, as it differs from its plain form"),
        (wrong_backward, "failed its trial, as it differs from its plain form"),
        (leaning_on_neighbours, "failed its trial, as it depends on a row's neighbours"),
        (unsteady, "failed its trial, as it differs from one run to the next"),
        (not_building, "could not run (RuntimeError: out of resource: shared memory)"),
    ],
)
def test_a_kernel_that_fails_on_one_rank_is_used_on_none_and_one_line_says_so(gpu_ranks, fault, reason):
    first, second = gpu_ranks.run(2, prove_with, fault)
    assert first[:2] == second[:2] == ({"swiglu": f"swiglu {reason}", "rotate": None}, True)
    assert (len(first[2]), second[2]) == (1, [])
    assert reason in first[2][0]


def prove_without_swiglu_on_the_last_rank(group):
    last = group.rank == group.world - 1
    trials = [trial for trial in layers.trials(torch.float32, []) if not (last and trial.kernel == "swiglu")]
    return proof.prove(trials, group), swiglu.kernel(torch.ones(2, 2, device=group.device)) is NotImplemented


def test_a_kernel_that_only_some_ranks_have_is_used_on_none(gpu_ranks):
    expected = {"swiglu": "only some ranks have swiglu", "rotate": None}, True
    assert gpu_ranks.run(2, prove_without_swiglu_on_the_last_rank) == [expected] * 2


def prove_inside(group, setting):
    inside = torch.autocast(group.device.type, torch.bfloat16) if setting == "autocast" else torch.device(group.device)
    with inside, mock.patch.object(proof, "_fault", forgetting(proof._fault)):
        return proof.prove(layers.trials(torch.float32, []), group)


@pytest.mark.parametrize("setting", ["autocast", "default device"])
def test_a_callers_settings_fail_no_trial(gpu_ranks, setting):
    assert gpu_ranks.run(1, prove_inside, setting) == [{"swiglu": None, "rotate": None}]


def train_with_a_fault(group, recipe, overrides, **request):
    with spoiled(group, not_building):
        return train_here(group, recipe, overrides, **request)


def test_a_checkpoint_names_its_kernels_and_a_resume_with_others_says_so(gpu_ranks, llama, tmp_path):
    runs, settings = Runs(gpu_ranks, tmp_path, llama), ("device=cuda", "precision=bf16", "batch.step_rows=2")
    gpu_ranks.run(1, train_with_a_fault, runs.recipe, settings, microbatches=1)
    environment = ductile.Checkpoint(tmp_path / "run").extra["about"]["environment"]
    assert "rms_norm" in environment["kernels"] and "swiglu" not in environment["kernels"]
    assert {"processor", "multiprocessors", "Triton"} <= environment.keys()
    assert "only to rounding: kernels was ductile" in runs.train("run", 1, *settings, stop=1)
    assert "only to rounding" not in runs.train("run", 1, *settings, stop=0)


def train_with_no_kernels(group, recipe, overrides):
    with mock.patch.object(proof, "_fault", return_value="Triton is missing"):
        return train_here(group, recipe, overrides)


def test_the_plain_forms_keep_the_bits_too(gpu_ranks, llama, tmp_path):
    runs = Runs(gpu_ranks, tmp_path, llama)
    common = "device=cuda", "steps=2", "batch.step_rows=4", "data.pack=true", "data.max_length=30"
    for world in (1, 3):
        settings = *common, f"output={tmp_path / str(world)}"
        assert "Finished" in gpu_ranks.run(world, train_with_no_kernels, runs.recipe, settings)[0]
    assert_same_bits(runs.tensors("3"), runs.tensors("1"))


def test_a_trial_that_runs_out_of_memory_does_not_change_the_kernels():
    trial = Trial("swiglu", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(torch.OutOfMemoryError):
        proof._fault(trial, torch.device("cpu"))
