import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import ductile
from ductile import InputError, StateError, Totals, Window, WindowRecord
from tests.support.sharded import piece_of, run_rounds, whole
from tests.support.toy import Toy, assert_close, assert_same_bits, gradient_sums, microbatches

BATCHES = microbatches([1, 15, 7, 2])


class Dot(nn.Module):
    """The gradient of `used` is the input."""

    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(5))
        self.frozen = nn.Parameter(torch.ones(5), requires_grad=False)

    def forward(self, x):
        return (self.used * x).sum()


def opened(group=None, compute_dtype=None, **options):
    model = ductile.shard(Dot(), group, compute_dtype=compute_dtype)
    return model, Window(model, **options)


def mean_of(group, **options):
    model = ductile.shard(Toy(), group)
    window = Window(model, **options)
    run_rounds(model, window, BATCHES)
    mean = window.finish()
    return whole(model, mean.pieces), mean.totals, window.totals


@pytest.mark.parametrize("options", [{}, {"scale": 1024.0}, {"dtype": torch.float64, "scale": 0.5}])
def test_the_mean_divides_once_by_all_the_targets(ranks, options):
    sums, loss = gradient_sums(Toy(), BATCHES)
    for mean, totals, after in ranks.run(3, mean_of, **options):
        assert (totals, after) == (Totals(weight=25.0, count=25, microbatches=4, loss=loss), Totals())
        assert {tensor.dtype for tensor in mean.values()} == {options.get("dtype", torch.float32)}
        assert_close(mean, {name: tensor / 25 for name, tensor in sums.items()}, 1e-6)


def small_contributions(group):
    model, window = opened(group, torch.bfloat16)
    values = [1.0] + [2.0**-9] * 32
    for first in range(0, len(values), group.world):
        if first + group.rank < len(values):
            window.backward(model(torch.full((5,), values[first + group.rank])), count=1)
        else:
            window.idle()
    return whole(model, window.finish_sums().pieces)["used"].tolist()


def test_small_bf16_contributions_are_not_lost(ranks):
    assert ranks.run(3, small_contributions)[0] == [1.0625] * 5


def test_the_weight_divides_and_never_multiplies_the_loss():
    model, window = opened(scale=8.0)
    window.backward(model(torch.full((5,), 3.0)), count=7, weight=torch.tensor(0.25))
    assert window.record().gradients["used"].tolist() == [24.0] * 5
    mean = window.finish()
    assert (mean.pieces["used"].tolist(), mean.totals) == ([12.0] * 5, Totals(0.25, 7, 1, 15.0))


def test_a_weight_too_small_for_fp32_still_divides():
    model, window = opened()
    window.backward(model(torch.full((5,), 2.0**-140)), count=1, weight=2.0**-160)
    assert window.finish().pieces["used"].tolist() == [2.0**20] * 5


def zero_weights(group):
    model, window = opened(group)
    window.backward(model(torch.full((5,), 0.0 if group.rank else 6.0)), count=3 * (not group.rank))
    one_without_targets = window.finish()
    window.backward(model(torch.full((5,), math.nan)), count=2, weight=0.0)
    return [(whole(model, mean.pieces), mean.totals) for mean in (one_without_targets, window.finish())]


def test_a_weight_of_zero_counts_as_a_microbatch_and_gives_zeros_even_over_nan(ranks):
    (first, first_totals), (second, second_totals) = ranks.run(2, zero_weights)[1]
    assert_same_bits(first, {"used": torch.full((5,), 2.0)})
    assert (first_totals.weight, first_totals.microbatches) == (3, 2)
    assert_same_bits(second, {"used": torch.zeros(5)})
    assert (second_totals.count, second_totals.microbatches, second_totals.mean_loss) == (4, 2, None)


def test_an_empty_window_has_sums_but_no_mean():
    _, window = opened()
    window.idle()
    sums = window.finish_sums()
    assert (sums.pieces, sums.totals) == ({}, Totals())
    with pytest.raises(InputError, match="no microbatches"):
        window.finish()


def test_finished_gradients_are_not_touched_by_the_next_window():
    model, window = opened(scale=2.0)
    window.backward(model(torch.ones(5)), count=1)
    sums = window.finish_sums()
    window.backward(model(torch.full((5,), 7.0)), count=1)
    assert (sums.pieces["used"].tolist(), sums.scale) == ([2.0] * 5, 2.0)


BAD_WEIGHTS = [
    -1.0,
    math.nan,
    math.inf,
    "1",
    True,
    torch.ones(2),
    torch.tensor(1),
    np.float16(1),
    torch.tensor(1.0).bfloat16(),
]


def refusals(group):
    """Only rank 1 is at fault. Every rank must raise, with the window as it was and fit to go on."""
    model, window = opened(group)
    window.backward(model(torch.ones(5)), count=1)
    before = window.record()
    cases = [("the weight must be", {"weight": weight}, None) for weight in BAD_WEIGHTS]
    cases += [("the count must be", {"count": count}, None) for count in (-1, 1.5, True)]
    cases += [
        ("scalar", {}, lambda loss: loss.expand(2)),
        ("scalar", {}, lambda loss: 1.0),
        ("not differentiable", {}, lambda loss: loss.detach()),
    ]
    for message, arguments, spoil in cases:
        loss = model(torch.ones(5))
        if group.rank == 1:
            loss = spoil(loss) if spoil else loss
        with pytest.raises(InputError, match=f"on rank 1: .*{message}"):
            window.backward(loss, **{"count": 1} | (arguments if group.rank == 1 else {}))
    with pytest.raises(InputError, match="does not come from a call of the model in this round"):
        window.backward(torch.ones((), requires_grad=True), count=1)
    with pytest.raises(InputError, match="must be finite"):
        window.backward(model(torch.ones(5)), count=1, weight=1e308)
    assert window.totals == before.header.totals
    assert_same_bits(window.record().gradients, before.gradients)
    window.backward(model(torch.ones(5)), count=1)
    return whole(model, window.finish_sums().pieces)["used"].tolist()


def test_a_bad_weight_count_or_loss_is_refused_on_all_ranks_before_backward(ranks):
    assert ranks.run(3, refusals) == [[6.0] * 5] * 3


def changed_model(group):
    changes = {
        "unused was replaced": lambda module: setattr(module, "unused", nn.Parameter(torch.ones(5))),
        "extra was added": lambda module: setattr(module, "extra", nn.Parameter(torch.ones(5))),
        "unused was removed": lambda module: delattr(module, "unused"),
        "unused was frozen": lambda module: module.unused.requires_grad_(False),
    }
    for message, change in changes.items():
        model, window = opened(group)
        if group.rank == 1:
            change(model.module)
        with pytest.raises(InputError, match=message):
            window.backward(model(torch.ones(5)), count=1)
        assert window.totals == Totals()


def test_a_changed_model_is_refused_on_all_ranks(ranks):
    ranks.run(2, changed_model)


def adding(group):
    model, window = opened(group, scale=2.0)
    mine = piece_of(torch.arange(5.0), group.rank, group.world)
    for message, gradients, weight in [
        ("frozen", {"frozen": mine} if group.rank else {}, 1.0),
        ("no parameter", {"usde": mine}, 1.0),
        ("shape", {"used": torch.ones(9)}, 1.0),
        ("the weight must be", {"used": mine}, -1.0),
        ("disagree", {"used": mine}, 1.0 + group.rank),
    ]:
        with pytest.raises(InputError, match=message):
            window.add(gradients, count=1, weight=weight)
    window.add({"used": mine}, count=3, weight=0.5)
    window.backward(model(torch.ones(5)), count=1, weight=0.25)
    mean = window.finish()
    return whole(model, mean.pieces), mean.totals


def test_gradients_that_are_already_scaled_and_summed_can_be_added(ranks):
    mean, totals = ranks.run(2, adding)[1]
    assert_same_bits(mean, {"used": (torch.arange(5.0) + 4) / 2})
    assert totals == Totals(1.0, 5, 3, 10.0)


def adding_on_replicas(group):
    window = Window(ductile.shard(Dot(), group, replicas=2))
    window.add({"used": torch.arange(5.0)}, count=1)
    return window.finish_sums().pieces["used"].tolist()


def test_gradients_that_are_added_on_every_replica_count_once(ranks):
    assert ranks.run(2, adding_on_replicas) == [[0.0, 1.0, 2.0, 3.0, 4.0]] * 2


def loss_total_after_a_short_round(group, losses):
    model = ductile.shard(Dot(), group, replicas=2)
    window = Window(model)
    for microbatches_in_round in (losses[:1], losses[1:]):
        if mine := microbatches_in_round[window.turn :]:
            window.backward(model(torch.tensor([mine[0], 0, 0, 0, 0])), count=1)
        else:
            window.idle()
    return window.totals.loss


def test_replicas_total_their_losses_in_microbatch_order(ranks):
    """After a round of one microbatch, replica 1 goes first. In rank order, the 1 would be rounded away."""
    assert ranks.run(2, loss_total_after_a_short_round, [2.0**60, -(2.0**60), 1.0]) == [1.0, 1.0]


@pytest.mark.parametrize("options", [{"scale": 0.0}, {"scale": math.inf}, {"scale": -1.0}, {"dtype": torch.bfloat16}])
def test_a_bad_scale_or_work_dtype_is_refused(options):
    with pytest.raises(StateError):
        opened(**options)


def test_the_scale_changes_only_between_windows():
    model, window = opened()
    window.backward(model(torch.ones(5)), count=1)
    with pytest.raises(StateError, match="fixed for a window"):
        window.scale = 2.0
    window.finish()
    window.scale = 0.5
    assert window.scale == 0.5


def test_a_record_is_a_copy_that_survives_a_file_and_replaces_a_window(tmp_path):
    model, window = opened(dtype=torch.float64, scale=4.0)
    window.backward(model(torch.full((5,), 0.1)), count=2, weight=0.1 + 2e-17)
    record, totals = window.record(), window.totals
    window.backward(model(torch.ones(5)), count=1)
    record.save(tmp_path / "window")
    loaded = WindowRecord.load(tmp_path / "window")
    assert loaded.header == record.header
    window.load(loaded)
    assert window.totals == totals
    assert_same_bits(window.finish_sums().pieces, {"used": torch.full((5,), 0.1).double() * 4})
    assert loaded.to("meta").gradients["used"].is_meta


def test_the_header_can_be_taken_alone_and_joined_to_the_gradients_again():
    model, window = opened()
    window.backward(model(torch.ones(5)), count=2)
    header, sums = window.header(), window.finish_sums()
    joined = header.join(sums.pieces)
    assert joined.gradients["used"] is sums.pieces["used"]
    window.load(joined)
    assert window.finish().pieces["used"].tolist() == [0.5] * 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: {"version": 2}, "version 2"),
        (lambda header: {"scale": 2.0}, "the scale differs: 2.0 and 1.0"),
        (lambda header: {"dtype": torch.float64}, "dtype"),
        (lambda header: {"totals": Totals()}, "no microbatches"),
        (lambda header: {"replica": 1}, "replica 1"),
        (lambda header: {"placements": header.placements[:2]}, "lacks frozen"),
        (
            lambda header: {"placements": (header.placements[0], *(p.moved(1, 2) for p in header.placements[1:]))},
            "unused: the piece",
        ),
    ],
)
def test_a_record_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    model, window = opened()
    window.backward(model(torch.ones(5)), count=1)
    record = window.record()
    with pytest.raises(StateError, match=message):
        window.load(WindowRecord(replace(record.header, **change(record.header)), {"used": torch.zeros(5)}))
    assert window.totals == record.header.totals
    assert_same_bits(window.record().gradients, record.gradients)
