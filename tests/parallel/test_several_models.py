"""A teacher and a student on the same ranks, and copies of a module."""

import copy
import gc
import types

import pytest
import torch

import ductile
from ductile import InputError
from tests.support import tiny, toy
from tests.support.sharded import whole
from tests.support.toy import Toy, assert_same_bits, microbatches

BATCHES = microbatches([5, 7])


def distil(group):
    """Each program runs one round. What each rank got from each, and then the gradients of a sound round."""
    student, teacher = ductile.shard(Toy(), group), ductile.shard(Toy(seed=1), ductile.Group())
    window, other_window, tokens = ductile.Window(student), ductile.Window(teacher), BATCHES[group.rank][0]

    def teach():
        with torch.no_grad():
            return teacher(tokens).item()

    def inside():
        loss, taught = student(tokens), teach()
        window.backward(loss, count=1)
        return taught

    def before():
        taught = teach()
        window.backward(student(tokens), count=1)
        return taught

    def nested():
        with student.module.blocks[1].register_forward_hook(lambda *_: teach() and None):
            student(tokens)

    def both_trained():
        losses = student(tokens), teacher(tokens)
        window.backward(losses[0], count=1)
        other_window.backward(losses[1], count=1)

    programs = {
        "inside, never called": (inside, window.idle),
        "inside, idle first": (inside, lambda: (teacher.idle(), window.idle())),
        "inside, idle last": (inside, lambda: (window.idle(), teacher.idle())),
        "before, never called": (before, window.idle),
        "both trained": (both_trained, lambda: (window.idle(), other_window.idle())),
        "nested": (nested, window.idle),
        "twice": (lambda: (student(tokens), student(tokens)), window.idle),
        "inside, none idle": (inside, inside),
        "before": (before, lambda: (teacher.idle(), window.idle())),
    }
    results = {}
    for name, by_rank in programs.items():
        window.clear()
        try:
            results[name] = by_rank[group.rank]()
        except InputError as error:
            results[name] = str(error), window.totals.microbatches
    return results, whole(student, window.finish_sums().pieces)


def test_a_second_model_works_or_is_refused_on_all_ranks(ranks):
    (active, sums), (idle, _) = ranks.run(2, distil)
    taught = [Toy(seed=1)(tokens).item() for tokens, _, _ in BATCHES]
    assert [results.pop("inside, none idle") for results in (active, idle)] == taught
    assert (active.pop("before"), idle.pop("before")) == (taught[0], (None, None))
    assert active == idle
    for name, (message, added) in active.items():
        assert ("called twice" if name == "twice" else "Run other models before the forward pass") in message
        assert added == 0
    assert_same_bits(sums, toy.gradient_sums(Toy(), BATCHES[:1])[0])


def reachable(root):
    """The ids of what it holds, also in bound methods and closures, but not in classes or globals."""
    seen, left = set(), [root]
    while left:
        if id(value := left.pop()) not in seen and not isinstance(value, type | types.ModuleType):
            seen.add(id(value))
            is_function = isinstance(value, types.FunctionType)
            left += [*(value.__closure__ or ()), *vars(value).values()] if is_function else gc.get_referents(value)
    return seen


@pytest.mark.parametrize("options", [{}, {"lora": ductile.Lora(), "quantize": "nf4"}], ids=["whole", "qlora"])
@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v4"])
def test_a_copy_of_an_opened_module_holds_nothing_of_the_original(kind, options, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)  # as on a CPU that has our kernels
    folder = tiny.save_mixture(tmp_path, kind) if kind == "mixtral" else "examples/small-v4"
    module = ductile.open_model(str(folder), torch.bfloat16, random_seed=0, **options).module
    ductile.Indexers(module)
    twin = copy.deepcopy(module)
    assert reachable(twin).isdisjoint(map(id, (*module.modules(), *module.parameters(), *module.buffers())))


def test_a_copy_computes_the_same_and_a_sharded_module_is_not_copied(alone, llama):
    opened, ids = ductile.open_model(str(llama), torch.bfloat16), torch.arange(9)[None]
    models = [
        ductile.shard(m.eval(), alone, weights=opened.weights) for m in (copy.deepcopy(opened.module), opened.module)
    ]
    with torch.no_grad():
        assert torch.equal(*(model(ids).logits for model in models))
    for sharded in (models[0], models[0].module, models[0].module.model.layers[0].self_attn):
        with pytest.raises(InputError, match=r"Copy it before shard\(\)"):
            copy.deepcopy(sharded)
