import math
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ductile
from ductile import (
    AdamW,
    Box,
    Muon,
    OptimizerOptions,
    OptimizerRecord,
    ParameterState,
    Piece,
    Placement,
    Role,
    StateError,
    Target,
    Totals,
    WindowHeader,
    WindowRecord,
    move_optimizer,
    move_window,
)
from tests.state.support import as_bytes, assert_same_record
from tests.support.sharded import piece_of, run_rounds, whole_state
from tests.support.toy import Toy, assert_same_bits, microbatches

TOTALS = Totals(weight=0.1 + 0.2, count=2**53 + 1, microbatches=3, loss=math.nan)
OPTIONS = OptimizerOptions(AdamW(amsgrad=True), Muon())


def noise(shape, dtype, seed):
    """Any bit pattern, NaNs and negative zeros included."""
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(256, (math.prod(shape) + 1, dtype.itemsize), dtype=torch.uint8, generator=generator)
    return data.view(dtype)[1:].view(shape)


def windows(parameters, world, dtype=torch.float32):
    """From {name: (shape, storage dtype, 'present' | 'absent' | 'frozen')}."""
    return [
        WindowRecord(
            WindowHeader(placements(parameters, rank, world), TOTALS, dtype, 0.5),
            {
                name: piece_of(noise(shape, dtype, index), rank, world)
                for index, (name, (shape, _, presence)) in enumerate(parameters.items())
                if presence == "present"
            },
        )
        for rank in range(world)
    ]


def placements(parameters, rank, world):
    return tuple(
        Placement(name, Piece(shape, rank, world), dtype, presence != "frozen", (f"{name}-tied",))
        for name, (shape, dtype, presence) in parameters.items()
    )


def optimizers(parameters, world, masters=True):
    records = []
    for rank in range(world):
        roles, states = {}, {}
        for index, (name, (shape, dtype, presence)) in enumerate(parameters.items()):
            muon = len(shape) >= 2 and presence != "frozen" and index % 2 == 0
            roles[name] = Role("muon", stack=len(shape) > 2) if muon else Role()
            kinds = ["ema_momentum"] if muon else ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]
            if masters and dtype != torch.float32:
                kinds, dtype = [*kinds, "master"], torch.float32
            if presence == "present":
                held = {k: piece_of(noise(shape, dtype, index * 9 + n), rank, world) for n, k in enumerate(kinds)}
                states[name] = ParameterState(index + 1, held)
        records.append(
            OptimizerRecord(replace(OPTIONS, masters=masters), placements(parameters, rank, world), roles, states)
        )
    return records


some_parameters = st.dictionaries(
    st.sampled_from("abcde"),
    st.tuples(
        st.lists(st.integers(0, 5), max_size=3).map(tuple),
        st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
        st.sampled_from(["present", "present", "absent", "frozen"]),
    ),
)
chains = st.lists(st.integers(1, 7), min_size=2, max_size=4)


@given(some_parameters, chains, st.randoms(), st.booleans())
@pytest.mark.parametrize("kind", ["window", "optimizer"])
def test_any_chain_of_moves_gives_each_layouts_own_bytes_and_returns_the_original(
    kind, parameters, worlds, random, flag
):
    def build(world):
        if kind == "window":
            return windows(parameters, world, torch.float64 if flag else torch.float32)
        return optimizers(parameters, world, masters=flag)

    move = move_window if kind == "window" else move_optimizer
    records = build(worlds[0])
    for world in [*worlds[1:], worlds[0]]:
        random.shuffle(records)
        records = [move(records, rank=rank, world=world) for rank in range(world)]
        for record, expected in zip(records, build(world), strict=True):
            assert_same_record(record, expected)


A = {"a": ((2, 3), torch.bfloat16, "present")}
B = {"b": ((5,), torch.float32, "present"), "c": ((2, 2), torch.float32, "absent")}
BOTH = pytest.mark.parametrize(("build", "move"), [(windows, move_window), (optimizers, move_optimizer)])


def held(record, name):
    return {"sum": record.gradients[name]} if isinstance(record, WindowRecord) else record.states[name].tensors


def with_placement(record, **changes):
    """The first placement changed."""
    holder = record.header if isinstance(record, WindowRecord) else record
    holder = replace(holder, placements=(replace(holder.placements[0], **changes), *holder.placements[1:]))
    return replace(record, header=holder) if isinstance(record, WindowRecord) else holder


def with_header(record, **changes):
    return replace(record, header=replace(record.header, **changes))


@BOTH
def test_each_parameter_has_its_own_source_group_and_target_and_the_rest_is_left_out(build, move):
    records = [*build(A, 2), *build(B, 3), *build(A, 2)]
    for tensor in held(records[5], "a").values():
        tensor.fill_(7)  # a replica that is not selected
    moved = move(records, [Target("b", (5,), 0, 1, [4, 2, 3]), Target("a", (2, 3), 3, 4, [1, 0])])
    assert_same_bits(as_bytes(held(moved, "b")), as_bytes(held(build(B, 1)[0], "b")))
    assert_same_bits(as_bytes(held(moved, "a")), as_bytes(held(build(A, 4)[3], "a")))
    assert [p.name for p in getattr(moved, "header", moved).placements] == ["b", "a"]


@BOTH
def test_source_padding_is_ignored_target_padding_is_zero_and_the_result_is_a_copy(build, move):
    records = build(B, 4)
    for tensor in (*held(records[3], "b").values(), *(t[1:] for t in held(records[2], "b").values())):
        tensor.fill_(math.nan)
    moved = move(records, rank=2, world=4)
    for tensor in held(records[2], "b").values():
        tensor.zero_()
    assert_same_record(moved, build(B, 4)[2])


@BOTH
def test_an_owners_part_keeps_its_boxes_and_two_owners_are_no_group(build, move):
    def owned(record, first):
        piece = getattr(record, "header", record).placements[0].piece
        return with_placement(record, piece=Piece((9,), piece.rank, piece.world, (Box((first,), (5,)),)))

    records = build({"b": B["b"]}, 2)
    assert_same_record(move([owned(r, 4) for r in records], rank=1, world=3), owned(build({"b": B["b"]}, 3)[1], 4))
    with pytest.raises(StateError, match="b: the part of the tensor"):
        move([owned(records[0], 0), owned(records[1], 4)], rank=0, world=1)


def target(**changes):
    return replace(Target("a", (2, 3), 0, 1, [0, 1]), **changes)


@BOTH
@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([target(), target()], "a is listed twice in the targets"),
        ([target(rank=2, world=2)], "a: rank 2 is not one of a world of 2"),
        ([target(sources=[])], "a has no source records"),
        ([target(sources=[0, 5])], "no record 5"),
        ([target(sources=[0, -1])], "no record -1"),
        ([target(sources=[0, 2])], "a is not in record 2"),
        ([target(sources=[0])], "a: the size of the source group and its saved world differs: 1 and 2"),
        ([target(sources=[0, 0])], "a: records 0 and 0 repeat"),
        ([target(shape=(3, 2))], r"a: the logical shape differs: \(2, 3\) and \(3, 2\)"),
        ([target(world=2**63)], "a: .*64 bits"),
    ],
)
def test_a_bad_target_is_refused(build, move, targets, message):
    with pytest.raises(StateError, match=message):
        move([*build(A, 2), *build(B, 1)], targets)


@BOTH
def test_sources_that_are_not_one_group_are_refused_and_left_as_they_were(build, move):
    first, second = build(A, 2)
    holder = getattr(second, "header", second)
    twice = replace(holder, placements=holder.placements * 2)
    unknown = replace(holder, version=2)
    absent = {"a": ((2, 3), torch.bfloat16, "absent")}
    for other, message in [
        (replace(second, header=twice) if build is windows else twice, "a is listed twice in one record"),
        (replace(second, header=unknown) if build is windows else unknown, "version 2"),
        (build(A, 3)[1], "a: the source world differs: 2 and 3"),
        (with_placement(second, piece=Piece((3, 2), 1, 2)), "a: the logical shape"),
        (with_placement(second, dtype=torch.float16), "a: the storage dtype differs: torch.bfloat16 and torch.float16"),
        (with_placement(second, dtype=torch.float64), "a: storage must be fp32, fp16 or bf16"),
        (with_placement(second, trainable=False), "a .*frozen"),
        (with_placement(second, name="z"), "a has a .*(no placement|not a listed parameter)"),
        (build({"a": ((2, 3), torch.bfloat16, "frozen")}, 2)[1], "a: trainability differs"),
        (build(absent, 2)[1], "a: the presence of its (gradient|state) differs: True and False"),
    ]:
        with pytest.raises(StateError, match=message):
            move([first, other], [target()])
    with pytest.raises(StateError, match="no records"):
        move([], rank=0, world=1)
    with pytest.raises(StateError, match="either targets, or both"):
        move([first, second], rank=0)
    for record, expected in zip((first, second), build(A, 2), strict=True):
        assert_same_record(record, expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: windows(B, 1, torch.float64)[0], "work dtype differs"),
        (lambda r: with_header(r, scale=1.0), "scale differs: 0.5 and 1.0"),
        (lambda r: with_header(r, totals=replace(TOTALS, count=2**53)), "count differs"),
        (lambda r: with_header(r, totals=replace(TOTALS, microbatches=4)), "microbatches differs: 3 and 4"),
        (lambda r: with_header(r, totals=replace(TOTALS, weight=0.3)), "weight differs: 0.30000000000000004 and 0.3"),
        (lambda r: with_header(r, totals=replace(TOTALS, loss=1.0)), "the loss differs: nan and 1.0"),
        (lambda r: with_header(r, totals=replace(TOTALS, auxiliary=1.0)), "auxiliary loss differs"),
        (lambda r: with_header(r, totals=replace(TOTALS, terms=(1.0,))), "auxiliary terms differs"),
        (lambda r: with_header(r, totals=replace(TOTALS, tally=(1,))), "tally differs"),
        (lambda r: with_header(r, totals=replace(TOTALS, weight=math.inf)), "weight must be finite"),
        (lambda r: with_header(r, totals=replace(TOTALS, weight=-1.0)), "weight must be finite and not negative"),
        (lambda r: with_header(r, totals=replace(TOTALS, count=2**63)), "64 bits"),
        (lambda r: with_header(r, totals=Totals()), "no microbatches"),
        (lambda r: replace(with_header(r, totals=Totals(count=1)), gradients={}), "no microbatches"),
        (lambda r: replace(with_header(r, totals=Totals(weight=1.0)), gradients={}), "no microbatches"),
        (lambda r: replace(r, gradients={"b": torch.zeros(4)}), r"b: the shape of its gradient.*\(4,\) and \(5,\)"),
        (lambda r: replace(r, gradients={"b": torch.zeros(5).half()}), "b: the dtype of its gradient"),
    ],
)
def test_even_a_record_that_is_not_selected_must_be_valid_and_of_the_same_window(spoil, message):
    with pytest.raises(StateError, match=message):
        move_window([*windows(A, 2), spoil(windows(B, 1)[0])], [target()])


def test_one_replicas_part_is_never_moved_as_the_whole():
    parts = [with_header(record, replica=replica) for replica in (0, 1) for record in windows(A, 2)]
    with pytest.raises(StateError, match="a: the sums are replica 0's part, not the whole window's"):
        move_window(parts, [target()])
    with pytest.raises(StateError, match="replica 0's part, not replica 1's"):
        move_window(parts, [target(sources=[0, 3])], replica=1)
    assert move_window(parts, [target(sources=[2, 3])], replica=1).header.replica == 1


def with_state(record, clock=1, **tensors):
    held = {kind: t for kind, t in {**record.states["a"].tensors, **tensors}.items() if t is not None}
    return replace(record, states={"a": ParameterState(clock, held)})


def as_adamw(record):
    moments = dict.fromkeys(("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), torch.zeros(3))
    return replace(with_state(record, ema_momentum=None, **moments), roles={"a": Role()})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda r: replace(r, options=replace(OPTIONS, muon=Muon(momentum=0.9))),
            "muon.momentum differs: 0.95 and 0.9",
        ),
        (as_adamw, "a: the role differs"),
        (lambda r: with_state(r, clock=2), "a: the clock differs: 1 and 2"),
        (lambda r: with_state(r, clock=0), "a has optimizer state, so its clock cannot be 0"),
        (lambda r: with_state(r, ema_momentum=None, sgd_momentum=torch.zeros(3)), "a: the kind of state"),
        (lambda r: with_state(r, master=None), "a: the kind of state"),
        (lambda r: with_state(r, master=torch.zeros(3).bfloat16()), "a: the dtype of its master"),
        (lambda r: with_state(r, master=torch.zeros(2)), "a: the shape of its master"),
        (
            lambda r: with_state(optimizers(A, 2, masters=False)[1], ema_momentum=torch.zeros(3)),
            "a: the dtype of its ema_momentum.*float32 and torch.bfloat16",
        ),
        (lambda r: replace(r, states={**r.states, "z": r.states["a"]}), "z has a role or state, but is not a listed"),
        (lambda r: with_placement(as_adamw(r), trainable=False), "a has optimizer state but is frozen"),
        (lambda r: replace(r, roles={}), "a has no role"),
        (lambda r: with_placement(r, piece=Piece((6,), 1, 2)), "a: Muon needs a matrix"),
        (
            lambda r: with_placement(r, piece=Piece((4, 3), 1, 2, (Box((0, 0), (2, 3)),))),
            "a: Muon needs whole matrices",
        ),
    ],
)
def test_optimizer_state_that_is_invalid_or_differs_is_refused(spoil, message):
    first, second = optimizers(A, 2)
    with pytest.raises(StateError, match=message):
        move_optimizer([first, spoil(second)], [target()])


@pytest.mark.parametrize(
    "record", [windows(A | B, 2, torch.float64)[1], optimizers(A | B, 2)[1], optimizers(A, 9, False)[8]]
)
def test_a_record_survives_a_file_at_its_exact_dtypes_and_moves_to_a_device(record, tmp_path):
    record.save(tmp_path / "record")
    assert_same_record(type(record).load(tmp_path / "record"), record)
    assert all(tensor.is_meta for tensor in held(record.to("meta"), "a").values())
    with pytest.raises(StateError, match="not a record of the kind"):
        (OptimizerRecord if isinstance(record, WindowRecord) else WindowRecord).load(tmp_path / "record")


@BOTH
def test_a_move_in_the_background_gives_the_values_at_the_call(build, move):
    records, gate = build(A, 2), threading.Event()
    ductile.background(gate.wait, 60)
    moving, failing = ductile.background(move, records, rank=1, world=3), ductile.background(move, [], rank=0, world=1)
    for tensor in held(records[0], "a").values():
        tensor.zero_()
    assert not moving.done()
    gate.set()
    assert_same_record(moving.result(60), build(A, 3)[1])
    assert isinstance(failing.exception(60), StateError)


def training(group, module, records=None):
    model = ductile.shard(module, group)
    roles = {name: Role("muon") for name in model.placements if name.endswith(("up.weight", "down.weight"))}
    window, optimizer = (
        ductile.Window(model),
        ductile.Optimizer(model, AdamW(0.01), muon=Muon(0.01), roles=roles, clip=1.0),
    )
    batches = microbatches([3, 5, 2, 7, 4], seed=1)
    if records:
        window.load(move_window([record for record, _ in records], rank=group.rank, world=group.world))
        optimizer.load(move_optimizer([record for _, record in records], rank=group.rank, world=group.world))
    else:
        run_rounds(model, window, microbatches([4, 6]))
        optimizer.step(window.finish())
        run_rounds(model, window, batches[:3])
    weights, gate = {name: model.full_tensor(name) for name in model.placements}, threading.Event()
    ductile.background(gate.wait, 60)
    snapshot = ductile.background(lambda *records: records, window, optimizer)
    run_rounds(model, window, batches[3:])
    optimizer.step(window.finish())
    gate.set()
    return weights, snapshot.result(60), whole_state(model, optimizer)


def test_muon_keeps_its_bits_across_a_mid_window_move_of_background_snapshots(ranks):
    results = ranks.run(2, training, Toy(dropout=0.1))
    module = Toy(dropout=0.1)
    module.load_state_dict(results[0][0], strict=False)
    moved = ranks.run(3, training, module, [records for _, records, _ in results])
    assert_same_bits(moved[2][2], results[0][2])
