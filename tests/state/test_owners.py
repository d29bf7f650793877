from dataclasses import replace

import pytest
import torch

import ductile
from ductile import Ownership, StateError, StorageRecord, Target, change_owners, move_storage, move_window
from tests.state.support import assert_same_record
from tests.support import moe
from tests.support.sharded import run_rounds, whole, whole_state
from tests.support.toy import assert_same_bits, microbatches

BATCHES = microbatches([3, 5, 2, 7, 4], seed=1)
LAYOUTS = {
    "one": (1, None),
    "two": (2, [0, 3, 5]),
    "grid": (4, [0, 3, 5]),
    "empty": (4, {0: [0, 0, 0, 4, 5], 2: "local"}),
}


def build(group, owners, seed=0):
    module = moe.mixture(seed=seed)
    module.blocks[0].again = module.blocks[0].experts.up
    module.register_buffer("selection", torch.arange(5.0) + seed)
    model = moe.shard(module, group, owners)
    roles = {name: ductile.Role("muon", stack=True) for name in model.placements if name.endswith("experts.down")}
    return model, ductile.Optimizer(model, muon=ductile.Muon(0.01), roles=roles), ductile.Window(model)


def finish(model, optimizer, window):
    run_rounds(model, window, BATCHES[3:])
    optimizer.step(window.finish())
    return whole_state(model, optimizer) | {"selection": model.module.selection}


def records_and_end(group, owners):
    model, optimizer, window = build(group, owners)
    run_rounds(model, window, microbatches([4, 6]))
    optimizer.step(window.finish())
    run_rounds(model, window, BATCHES[:3])
    return (model.record(), optimizer.record(), window.record()), finish(model, optimizer, window)


@pytest.fixture(scope="module")
def saved(ranks):
    """For each layout, all ranks' storage, optimizer and window records; and the unbroken end."""
    results = {name: ranks.run(world, records_and_end, owners) for name, (world, owners) in LAYOUTS.items()}
    kinds = {name: list(zip(*(records for records, _ in by_rank), strict=True)) for name, by_rank in results.items()}
    return kinds | {"end": results["one"][0][1]}


def experts_alone(records):
    """Of the one owner whose ranks' records these are, on one rank."""
    owned = [p for p in records[0].header.placements if p.layer is not None]
    return move_storage(records, [Target(p.name, p.piece.shape, 0, 1, range(len(records))) for p in owned])


def assert_same(actual, expected):
    if not isinstance(expected, StorageRecord):
        return assert_same_record(actual, expected)
    assert actual.header == expected.header
    assert_same_bits(actual.pieces, expected.pieces)
    assert_same_bits(actual.buffers, expected.buffers)


@pytest.mark.parametrize("new", LAYOUTS)
@pytest.mark.parametrize("old", LAYOUTS)
def test_changing_owners_gives_the_records_that_those_owners_took_themselves(saved, old, new):
    ownership, world = saved[new][0][0].header.ownership, LAYOUTS[new][0]
    for records, expected in zip(saved[old], saved[new], strict=True):
        for rank in range(world):
            assert_same(change_owners(records[::-1], ownership, rank=rank, world=world), expected[rank])


def continue_from(group, owners, kinds):
    parts = build(group, owners, seed=9)
    for part, records in zip(parts, kinds, strict=True):
        part.load(change_owners(records, parts[0].ownership, rank=group.rank, world=group.world))
    return finish(*parts)


def test_training_goes_on_under_new_owners_to_the_unbroken_bits(ranks, saved):
    assert_same_bits(ranks.run(3, continue_from, [0, 1, 1, 5], saved["grid"])[0], saved["end"])


def test_changing_owners_needs_every_rank_of_every_owner_once(saved):
    storage, other = saved["grid"][0], Ownership(1, {0: (0, 5), 2: (0, 5)})
    for records, ownership, message in [
        (storage[:2], other, "the size of the source group"),
        ((*storage, storage[0]), other, "repeat one source rank"),
        ((*storage[:3], saved["empty"][0][3]), other, "the ownership differs"),
        ((*storage[:3], saved["grid"][2][3]), other, "not all of one kind"),
        (storage, Ownership(1, {0: (0, 4), 2: (0, 5)}), r"layer 0 are \[0, 4\]"),
        (storage, Ownership(1, {0: (0, 5)}), "layer 2 has experts"),
        ([experts_alone(storage[:2])], Ownership(1, {0: (0, 5), 2: (0, 5)}), "number of values"),
    ]:
        with pytest.raises(ductile.InputError, match=message):
            change_owners(records, ownership, rank=0, world=1)


def test_repartition_takes_one_owners_data_ranks_and_keeps_ownership(saved):
    grid, two = saved["grid"][0], saved["two"][0]
    moved = experts_alone(grid[2:])
    moved.check()
    assert moved.header.ownership == two[1].header.ownership
    assert_same_bits(
        moved.pieces, {name: piece for name, piece in two[1].pieces.items() if "experts" in name or "again" in name}
    )
    name = "blocks.2.experts.up"
    window = move_window(saved["grid"][2], [Target(name, (5, 22, 38), 0, 1, [1, 0])])
    assert_same_bits(window.gradients, {name: saved["two"][2][0].gradients[name]})
    for two_owners in (grid[1:3], grid, two):
        with pytest.raises(StateError, match="the part of the tensor that its sources share"):
            experts_alone(two_owners)


def test_moving_the_storage_of_several_owners_gives_all_of_it(saved):
    grid, two = saved["grid"][0], saved["two"][0]
    for sources, wanted in ((grid, two), (two[::-1], grid)):
        for rank, expected in enumerate(wanted):
            assert_same(move_storage(sources, rank=rank, world=len(wanted)), expected)
    with pytest.raises(StateError, match="needs the records of all 4 ranks"):
        move_storage(grid[2:], rank=0, world=1)
    with pytest.raises(ductile.InputError, match="must divide the 3 shard ranks"):
        move_storage(grid, rank=0, world=3)


@pytest.mark.parametrize(
    ("layout", "ownership", "message"),
    [
        ("one", Ownership(0, {0: (0,), 2: (0,)}), "degree"),
        ("one", Ownership(1, {0: (0, 5), 1: (3, 1), 2: (0, 5)}), r"layer 1 are \[3, 1\]"),
        ("one", Ownership(1, {0: (0, 5), 2: (0, 5), 7: (0, 5)}), "has a layer 7"),
        ("one", Ownership(3, {}), "has no experts"),
        ("one", Ownership(2, {0: (0, 5, 5), 2: (0, 5, 5)}), "cannot have an expert degree of 2"),
        ("one", Ownership(2, {0: None, 2: None}), "cannot have an expert degree of 2"),
        ("two", Ownership(2, {0: (0, 1, 5), 2: (0, 3, 5)}), "that the ownership gives this rank"),
        ("grid", Ownership(1, {0: (0, 5), 2: (0, 5)}), "that the ownership gives this rank"),
    ],
)
def test_an_impossible_ownership_is_neither_saved_nor_loaded(saved, layout, ownership, message, tmp_path, monkeypatch):
    record = saved[layout][0][0]
    record = replace(record, header=replace(record.header, ownership=ownership))
    with pytest.raises(StateError, match=message):
        record.save(tmp_path / "record")
    with monkeypatch.context() as patch:
        patch.setattr(StorageRecord, "check", lambda _: None)
        record.save(tmp_path / "record")
    with pytest.raises(StateError, match=message):
        StorageRecord.load(tmp_path / "record")


def test_a_record_of_some_experts_must_be_one_owners(saved):
    record = experts_alone(saved["grid"][0][2:])
    with pytest.raises(StateError, match="not those of one owner"):
        replace(record.header, ownership=Ownership(2, {0: (0, 3, 5), 2: (0, 2, 5)})).check()


def inventory_of(group):
    return build(group, {0: [0, 5, 5], 2: "local"})[0].inventory()


def test_the_inventory_sorts_names_by_whether_an_owner_has_them(ranks):
    first, second = ranks.run(2, inventory_of)
    assert first == second
    assert (first.layers, first.ownership) == (3, Ownership(2, {0: (0, 5, 5), 2: None}))
    owned = ("blocks.0.again", *(f"blocks.0.experts.{name}" for name in ("bias", "down", "up")))
    assert (first.owned_parameters, first.owned_state) == (owned, tuple(sorted([*owned, "blocks.0.experts.packed"])))
    assert {"blocks.0.router.weight", "blocks.0.shared.gain", "blocks.2.experts.up", "head.weight"} < set(
        first.other_parameters
    )
    assert set(first.other_state) - set(first.other_parameters) == {"blocks.2.experts.packed"}
    assert list(first.other_state) == sorted(first.other_state) and not set(first.other_state) & set(first.owned_state)


def test_a_storage_record_survives_a_file(saved, tmp_path):
    (record := saved["empty"][0][1]).save(tmp_path / "record")
    assert_same(StorageRecord.load(tmp_path / "record"), record)


def with_last(record, piece=None, **changes):
    """The last parameter changed, so that a load which wrote as it checked would have written all the others."""
    *others, last = record.header.placements
    changed = replace(last, **changes)
    pieces = {name: t for name, t in record.pieces.items() if name != last.name}
    pieces[changed.name] = record.pieces[last.name].to(changed.dtype)
    changed = replace(changed, piece=piece or changed.piece)
    return replace(record, header=replace(record.header, placements=(*others, changed)), pieces=pieces)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: replace(r, header=replace(r.header, architecture="Other")), "architecture differs: Other and Toy"),
        (lambda r: replace(r, header=replace(r.header, architecture="")), "needs an architecture id"),
        (lambda r: replace(r, header=replace(r.header, layers=4)), "layers differs: 4 and 3"),
        (
            lambda r: replace(r, header=replace(r.header, ownership=Ownership(1, {0: (0, 5), 2: None}))),
            "ownership differs",
        ),
        (lambda r: replace(r, header=replace(r.header, version=2)), "version 2"),
        (lambda r: with_last(r, name="other"), "lacks blocks.2.experts.packed"),
        (lambda r: with_last(r, piece=ductile.Piece((5, 2, 19))), "the logical shape"),
        (lambda r: with_last(r, dtype=torch.int32), "the storage dtype"),
        (lambda r: with_last(r, trainable=True), "storage must be"),
        (lambda r: with_last(r, aliases=("tied",)), "tied names"),
        (lambda r: replace(r, buffers={}), "lacks selection"),
    ],
)
def test_restoring_checks_everything_before_it_writes_anything(alone, saved, spoil, message):
    model = build(alone, None, seed=9)[0]
    before = whole(model)
    with pytest.raises(StateError, match=message):
        model.load(spoil(saved["one"][0][0]))
    assert_same_bits(whole(model), before)
