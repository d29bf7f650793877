import pytest
import torch
import transformers
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

import ductile
from ductile import HyperConnection, InputError
from ductile.nn import mhc
from tests.support.toy import assert_close

CONVENTIONS = ["paper", "transformers"]


def scrambled(width, streams=4, dtype=torch.float32, **options):
    torch.manual_seed(0)
    connection = HyperConnection(width, streams, **options).to(dtype)
    connection.base.data.normal_()
    connection.scale.data.uniform_(0.5, 1.5)
    return connection


def results(function, streams, parameters):
    out = function(streams)
    gradient = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return dict(enumerate([out, *torch.autograd.grad(out, [streams, *parameters], gradient)]))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_the_connection_passes_gradcheck(convention):
    connection = scrambled(3, 3, torch.float64, convention=convention, iterations=5)
    names, streams = ("fn", "base", "scale"), torch.randn(2, 2, 3, 3, dtype=torch.float64, requires_grad=True)

    def run(streams, *parameters):
        return torch.func.functional_call(connection, dict(zip(names, parameters, strict=True)), (streams, torch.sin))

    assert torch.autograd.gradcheck(run, (streams, *connection.parameters()))


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)
def test_the_connection_equals_the_plain_reference_over_several_chunks(convention, dtype, tolerance):
    exact = scrambled(700, 3, torch.float64, convention=convention)
    connection = scrambled(700, 3, torch.promote_types(dtype, torch.float32), convention=convention)
    connection.load_state_dict(exact.state_dict())
    streams = torch.randn(3, 101, 3, 700).to(dtype).requires_grad_()
    expected = results(
        lambda x: mhc.reference(x, torch.tanh, *exact.parameters(), exact.mixing),
        streams.detach().double().requires_grad_(),
        exact.parameters(),
    )
    assert_close(results(lambda x: connection(x, torch.tanh), streams, connection.parameters()), expected, tolerance)


def test_forward_and_backward_equal_those_of_transformers():
    ours = scrambled(38, convention="transformers")
    stock = v4.DeepseekV4HyperConnection(transformers.DeepseekV4Config(hidden_size=38))
    stock.load_state_dict(ours.state_dict())

    def in_transformers(streams):
        post, comb, read = stock(streams)
        return post[..., None] * read.tanh()[..., None, :] + comb.mT @ streams

    streams = torch.randn(2, 7, 4, 38, requires_grad=True)
    expected = results(in_transformers, streams, stock.parameters())
    assert_close(results(lambda x: ours(x, torch.tanh), streams, ours.parameters()), expected, 3e-6)

    # The two conventions differ only by a transposition and the eps.
    paper = scrambled(38)
    order = torch.cat([torch.arange(8), 8 + torch.arange(16).view(4, 4).T.flatten()])
    paper.fn.data, paper.base.data = ours.fn.data[order], ours.base.data[order]
    assert_close({0: paper(streams, torch.tanh)}, {0: expected[0]}, 1e-5)


def test_the_learned_collapse_equals_that_of_transformers():
    layer = ductile.HyperLayer(38, torch.nn.Identity(), torch.nn.Identity(), convention="transformers")
    ours = ductile.HyperStack([layer], "learned").collapse
    ours.scale.data.fill_(0.7)
    stock = v4.DeepseekV4HyperHead(transformers.DeepseekV4Config(hidden_size=38))
    stock.load_state_dict({f"hc_{name}": value for name, value in ours.state_dict().items()})
    streams = torch.randn(2, 7, 4, 38)
    assert_close({0: ours(streams)}, {0: stock(streams)}, 1e-6)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("size", [0.5, 1e2, 1e4, 1e30])
def test_the_mixing_is_doubly_stochastic_and_stays_finite_for_large_logits(convention, size):
    connection = scrambled(8, convention=convention)
    connection.scale.data.fill_(size)
    connection.base.data.mul_(size)
    streams = torch.randn(500, 4, 8, requires_grad=True)
    _, _, mix, _ = mhc.read_streams(streams, *connection.parameters(), connection.mixing)
    assert (mix >= 0).all() and (mix.sum(dim=-1) - 1).abs().max() < 1e-5
    assert size > 1 or (mix.sum(dim=-2) - 1).abs().max() < 1e-4
    assert all(t.isfinite().all() for t in results(lambda x: connection(x, torch.tanh), streams, []).values())


def test_backward_keeps_only_the_streams_the_result_and_a_few_numbers_a_token():
    connection, streams, kept = scrambled(64), torch.randn(100, 4, 64, requires_grad=True), {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t.numel()), lambda _: None):
        connection(streams, lambda x: x * 2)
    parameters = sum(p.numel() for p in connection.parameters())
    assert sum(kept.values()) - parameters == 100 * (4 * 64 + 64 + (24 + 1) + (4 + 16))


def test_the_first_values_are_the_same_when_drawn_for_the_meta_device(alone):
    with torch.device("meta"):
        shell = HyperConnection(64)
    model, plain = ductile.shard(shell, alone, weights=ductile.random_weights(shell, 0)), HyperConnection(64)
    assert torch.equal(model.full_tensor("base"), plain.base) and torch.equal(model.full_tensor("scale"), plain.scale)
    assert plain.base[8:].view(4, 4).tolist() == (2 * torch.eye(4)).tolist()
    assert plain.base[:4].sigmoid().tolist() == pytest.approx([0.25] * 4)
    assert model.full_tensor("fn").std().item() == pytest.approx(1 / 16, rel=0.05)


def test_wrong_sizes_are_refused():
    with pytest.raises(InputError, match="2 or more streams"):
        HyperConnection(8, 1)
    with pytest.raises(InputError, match=r"must be \[..., 4, 8\], not \[3, 8\]"):
        HyperConnection(8)(torch.ones(3, 8), torch.tanh)
    with pytest.raises(InputError, match=r"must return \[3, 8\], not tuple"):
        HyperConnection(8)(torch.ones(3, 4, 8), lambda x: (x, None))


def test_autocast_does_not_narrow_the_gates():
    connection, streams = scrambled(38), torch.randn(7, 4, 38)
    expected = connection(streams, torch.tanh)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(connection(streams, torch.tanh), expected)
