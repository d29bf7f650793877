"""Units that do awkward things, beside plain PyTorch."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import ductile
from tests.support import moe, tiny
from tests.support.sharded import run_rounds, whole
from tests.support.toy import INNER, WIDTH, Block, Toy, assert_same_bits, gradient_sums, microbatches

LEVELS = ("selective", True, "offload")
BATCHES = microbatches([5, 15, 7])


class ChangesAResult(Block):
    def forward(self, x):
        hidden = self.up(self.norm(x))
        early = hidden + 1
        hidden[:, :3] += 1
        return self.down(hidden.mul_(2).relu() * early).add_(x)


class DoublesUnseen(torch.autograd.Function):
    """It changes its input as a Triton kernel would, without a torch operator."""

    @staticmethod
    def forward(ctx, x):
        x.detach().numpy()[...] *= 2
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class HasAKernelThatChangesAResult(Block):
    def forward(self, x):
        return x + self.down(DoublesUnseen.apply(self.up(self.norm(x))).tanh()).sin()


class TakesAGradient(Block):
    def forward(self, x):
        probe = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(probe.sin().square().sum(), probe)
        return super().forward(x * slope)


class HasItsOwnCheckpoint(Block):
    def forward(self, x):
        return checkpoint(super().forward, super().forward(x), use_reentrant=False)


class UnderAutocast(Toy):
    def forward(self, *arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(*arguments)


def toy_of(block, whole_model=Toy):
    module = whole_model()
    module.blocks = nn.ModuleList(block(0.2) for _ in range(3))
    return module


def sums_of(group, module, batches=BATCHES, **options):
    model = ductile.shard(module, group, **options)
    run_rounds(model, window := ductile.Window(model), batches)
    return whole(model, window.finish_sums().pieces)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "kinds",
    [
        (ChangesAResult,),
        (HasAKernelThatChangesAResult,),
        (TakesAGradient,),
        (HasItsOwnCheckpoint,),
        (Block, UnderAutocast),
    ],
    ids=str,
)
def test_writes_in_place_inner_gradients_inner_checkpoints_and_autocast_keep_the_bits(alone, kinds, level):
    assert_same_bits(sums_of(alone, toy_of(*kinds), recompute=level), gradient_sums(toy_of(*kinds), BATCHES)[0])


@pytest.mark.parametrize("level", LEVELS)
def test_backward_leaves_the_generator_where_the_forward_pass_left_it(alone, level):
    sums_of(alone, toy_of(Block), recompute=level)
    ours = torch.get_rng_state()
    gradient_sums(toy_of(Block), BATCHES)
    assert torch.equal(ours, torch.get_rng_state())


def mixture_sums(group, batches, **options):
    return sums_of(group, moe.mixture(), batches, expert_degree=3, owners=[0, 1, 1, 5], **options)


@pytest.mark.parametrize("level", ["selective", "offload"])
def test_owners_serve_while_they_are_idle_or_skip_a_layer(ranks, level):
    batches = microbatches([5, 15, 7, 3], uses=[[0, 1, 2], [1, 2], [0], [0, 1, 1, 2]])
    expected = ranks.run(3, mixture_sums, batches)[0]
    assert_same_bits(ranks.run(3, mixture_sums, batches, recompute=level)[0], expected)


def with_a_kernel_on_each_projection(group, folder, level):
    opened = ductile.open_model(str(folder), lora=ductile.Lora(rank=2, dropout=0.1))
    for name, member in opened.module.named_modules():
        if name.endswith("q_proj"):
            member.register_forward_hook(lambda module, inputs, output: DoublesUnseen.apply(output))
    model = ductile.shard(opened.module.train(), group, weights=opened.weights, expert_degree=2, recompute=level)
    window = ductile.Window(model)
    torch.manual_seed(0)
    if group.rank:
        window.idle()
    else:
        ids = torch.arange(3, 14)[None]
        window.backward(ductile.CausalLoss(model)(ids, ids), count=10)
    return whole(model, window.finish_sums().pieces)


def test_a_layer_with_an_unknown_kernel_is_recomputed_whole_while_an_idle_owner_serves_once(ranks, tmp_path):
    tiny.save_mixture(tmp_path, "qwen3_moe", attention_dropout=0.1)
    sums = (ranks.run(2, with_a_kernel_on_each_projection, tmp_path, level)[0] for level in ("selective", False))
    assert_same_bits(*sums)


class ChangesItsInput(Block):
    def forward(self, x):
        return super().forward(x.mul_(2))


class RunsDifferently(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x if self.calls == 1 else x[:, :INNER].sin() @ torch.ones(INNER, WIDTH))


class LeaksAResult(Block):
    def forward(self, x):
        self.leaked = self.up(x)
        return x + self.down(F.silu(self.leaked + 1))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("block", "message"),
    [
        (ChangesItsInput, "an input of the unit blocks.2 was changed in place"),
        (RunsDifferently, "ran other operations"),
    ],
)
def test_a_unit_that_cannot_be_repeated_is_refused_by_name(alone, block, message, level):
    with pytest.raises(ductile.InputError, match=message):
        sums_of(alone, toy_of(block), recompute=level)


def test_a_kept_result_that_is_changed_after_its_unit_is_refused(alone):
    model = ductile.shard(module := toy_of(LeaksAResult), alone, recompute="selective")
    loss = model(BATCHES[0][0])
    module.blocks[1].leaked.detach().zero_()
    with pytest.raises(ductile.InputError, match=r"a matmul in the unit blocks\.1 was changed in place"):
        ductile.Window(model).backward(loss, count=5)


@pytest.mark.parametrize("level", ["auto", "true", "full", None])
def test_an_unknown_level_is_refused_with_the_known_ones(alone, level):
    with pytest.raises(ductile.InputError, match='recompute must be False, "selective", True or "offload", not'):
        ductile.shard(Toy(), alone, recompute=level)


class GivenItsInputTwice(nn.Module):
    """torch's attention takes another path if its query is also its key."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.MultiheadAttention(6, 2) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, x, x)[0]
        return x.square().sum()


def sums_of_self_attention(group, level):
    torch.manual_seed(0)
    model = ductile.shard(GivenItsInputTwice(), group, recompute=level)
    (window := ductile.Window(model)).backward(model(torch.randn(5, 1, 6).to(group.device)), count=1)
    return whole(model, window.finish_sums().pieces)


def test_an_input_that_is_given_twice_is_still_one_tensor_under_offload(gpu_ranks):
    assert_same_bits(*(gpu_ranks.run(1, sums_of_self_attention, level)[0] for level in ("offload", False)))


class KeepsWeakReferences(Block):
    def forward(self, x):
        hidden = self.up(self.norm(x))
        self.made = [*getattr(self, "made", ()), StorageWeakRef(hidden.untyped_storage())]
        return x + self.down(hidden.tanh())


@pytest.mark.parametrize("level", ["selective", True])
def test_a_second_call_that_ends_early_leaves_nothing_to_the_garbage_collector(alone, level):
    gc.disable()
    try:
        sums_of(alone, module := toy_of(KeepsWeakReferences), BATCHES[:1], recompute=level)
        assert [storage.expired() for block in module.blocks for storage in block.made] == [True] * 6
    finally:
        gc.enable()
