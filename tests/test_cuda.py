import pytest
import torch

import ductile
from tests.checkpoint import scenario
from tests.moe import PlainExperts, mixture
from tests.sharded import run_rounds, whole
from tests.toy import Toy, assert_close, assert_same_bits, gradient_sums, microbatches
from tests.training.runs import Runs, train_here

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def gpu():
    with ductile.start("cuda") as group:
        yield group


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_have_the_bits_of_plain_pytorch(gpu, dtype, recompute):
    batches = [(tokens.cuda(), use, seed) for tokens, use, seed in microbatches([1, 15, 7, 2])]
    model = ductile.shard(Toy(dropout=0.2), gpu, compute_dtype=dtype, recompute=recompute)
    run_rounds(model, window := ductile.Window(model), batches)
    expected, _ = gradient_sums(Toy(dropout=0.2).to("cuda", dtype), batches)
    assert_same_bits(whole(model, window.finish_sums().pieces), {name: t.cpu() for name, t in expected.items()})


@pytest.mark.parametrize("recompute", [False, True])
def test_experts_equal_plain_pytorch(gpu, recompute):
    batches = [(tokens.cuda(), use, seed) for tokens, use, seed in microbatches([1, 15, 7, 2])]
    model = ductile.shard(mixture(), gpu, recompute=recompute)
    run_rounds(model, window := ductile.Window(model), batches)
    expected, _ = gradient_sums(mixture(PlainExperts).cuda(), batches)
    assert_close(whole(model, window.finish_sums().pieces), {name: t.cpu() for name, t in expected.items()}, 1e-5)


def test_a_checkpoint_from_inside_a_window_resumes(gpu, tmp_path):
    unbroken = scenario.train_and_save(gpu, tmp_path / "saved")
    assert_same_bits(scenario.load_and_train(gpu, tmp_path / "saved"), unbroken)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_trainer_keeps_its_bits_across_a_stop(gpu, llama, tmp_path, precision):
    runs = Runs(None, tmp_path, llama)
    for name, stop in (("unbroken", None), ("stopped", 8), ("stopped", None)):
        overrides = f"output={tmp_path / name}", "device=cuda", f"precision={precision}", "optimizer.name=muon"
        assert isinstance(train_here(gpu, runs.recipe, overrides, microbatches=stop), str)
    assert_same_bits(runs.tensors("stopped"), runs.tensors("unbroken"))
