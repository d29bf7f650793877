"""Tensor parallelism with the GPU's kernels."""

from unittest import mock

import pytest
import torch

import ductile
from ductile.kernels.trials import loss
from ductile.kernels.trials.proof import prove
from ductile.nn.collectives import TensorRanks
from ductile.nn.distillation import Divergence
from ductile.nn.loss import Logits, cross_entropy_sum, log_probabilities
from ductile.nn.vocabulary import SplitVocabulary
from tests.gpu import simulated
from tests.gpu.runs import GpuRuns
from tests.support import tiny
from tests.support.runs import Runs, assert_same_run

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
MODELS = {  # Each has one key-value head for its two ranks.
    "phi3": {"head_dim": None, "tie_word_embeddings": False},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "precision"), [("phi3", "bf16"), ("gemma2", "fp16")])
def test_the_bytes_are_the_same_at_a_fixed_degree_and_the_loss_is_a_cpus(gpu_ranks, ranks, tmp_path, kind, precision):
    model = tiny.save_model(tmp_path / "model", kind, **SIZES, **MODELS[kind])
    settings = "steps=2", "batch.step_rows=2", "optimizer.lr=2e-3"
    runs, split = GpuRuns(gpu_ranks, tmp_path, model), (*settings, f"precision={precision}", "layout.tensor=2")
    assert {"cross_entropy", "attention"} <= runs.train("unbroken", 2, *split)
    runs.train("moved", 2, *split, "recompute=selective", "offload=all", stop=3)
    runs.train("moved", 2, *split)
    assert_same_run(runs, "moved")

    Runs(ranks, tmp_path, model).train("cpu", 1, *settings)
    for ours, theirs in zip(runs.metrics("moved"), runs.metrics("cpu"), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.05)


def counts_of_the_losses(group):
    prove(loss.trials(torch.bfloat16), group)
    labels = torch.arange(3, device=group.device) * 50

    def logits(size):
        vocabulary = SplitVocabulary(TensorRanks(group), size)
        table = torch.randn(len(vocabulary.mine), 8, device=group.device).bfloat16().requires_grad_()
        return Logits(vocabulary.look_up(table, labels), table).split_over(vocabulary)

    with simulated.counting() as counts:
        weights = torch.ones(3, device=group.device)
        cross_entropy_sum(logits(101), labels, weights)[0].backward()
        log_probabilities(logits(101), labels).sum().backward()
        Divergence().sum(logits(101), logits(128).copy(), labels, weights)[0].backward()
    return dict(counts.sync_sites), counts.kernels["_cross_entropy"]


def test_a_split_vocabulary_uses_the_loss_kernel_and_never_waits_for_the_device(simulated_ranks):
    assert simulated_ranks.run(2, counts_of_the_losses) == [({}, 5)] * 2


def groups_tried(group, folder):
    opened = ductile.open_model(str(folder), torch.bfloat16)
    with mock.patch("ductile.parallel.kernel_setup.prove", return_value={}) as proving:
        ductile.shard(opened.module, group, weights=opened.weights, tensor_degree=2)
    return {trial.settings[0].group for trial in proving.call_args.args[0] if trial.kernel == "attention"}


def test_attention_is_tried_with_a_ranks_share_of_a_key_heads_queries(gpu_ranks, tmp_path):
    tiny.save_model(tmp_path, "llama", **SIZES, head_dim=16, num_attention_heads=4, num_key_value_heads=1)
    assert gpu_ranks.run(2, groups_tried, tmp_path) == [{2, 4}] * 2
