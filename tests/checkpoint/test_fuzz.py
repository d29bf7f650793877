"""Hostile manifests and headers, with their checksums made right so that they get past them."""

import copy
import json
import random
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import xxhash

import ductile
from ductile import Checkpoint, DamagedError, InputError
from ductile.checkpoint.manifest import _checksum, decode_manifest
from ductile.checkpoint.summary import summarise
from ductile.files.reader import TensorFile
from ductile.files.writer import write_tensors

NUMBERS = [-1, 0, 1, 2, 3, 10**6, 2**31, 2**40, 2**62, 2**63, 2**70, 10**400, 1e300, 0.5, float("nan"), True]
NAMES = [
    "",
    "x",
    "F32",
    "U8",
    "muon",
    "../../x",
    "/x",
    "a/../b",
    "\0",
    "\ud800",
    "x" * 5000,
    "__checksums__",
    "0",
    "-1",
]
SHAPES = [[], [0], [-1], [2**62], [2**31, 2**31], [0, 2**62, 2**62], [0, 2**62], [1] * 65, [2**62] * 2000]
JUNK = [*NUMBERS, *NAMES, *SHAPES, None, {}, {"x": 1}, json.loads("[" * 300 + "]" * 300)]


def mutate(value, rng):
    """Replace, rename or drop one thing, at any depth."""
    while True:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if not (isinstance(value[key], dict | list) and value[key] and rng.random() < 0.85):
            break
        value = value[key]
    kind = rng.random()
    if kind < 0.1:
        del value[key]
    elif kind < 0.25 and isinstance(value, dict):
        value[rng.choice(NAMES)] = value.pop(key)
    else:
        alike = {int: NUMBERS, float: NUMBERS, str: NAMES, list: SHAPES}.get(type(value[key]), JUNK)
        value[key] = copy.deepcopy(rng.choice(alike if kind < 0.8 else JUNK))


def sealed(contents, version=1):
    envelope = {"format": "ductile-checkpoint", "version": version, "checksum": _checksum(contents)}
    return json.dumps(envelope | {"contents": contents}).encode()


@contextmanager
def at_most(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


@pytest.fixture
def small(alone, tmp_path, request):
    """A checkpoint with one of everything, and its manifest's contents."""
    module = torch.nn.Linear(3, 2)
    module.register_buffer("counts", torch.arange(3))
    model = ductile.shard(module, alone)
    optimizer = ductile.Optimizer(model, muon=ductile.Muon(), roles={"weight": ductile.Role("muon")})
    window = ductile.Window(model, sums=getattr(request, "param", "float"))
    for step in (True, False):
        window.add(model.pieces, count=1)
        if step:
            optimizer.step(window.finish())
    ductile.save(tmp_path / "one", model, optimizer, window, extra={"position": {"step": 1}}, attachments={"a": b"a"})
    folder = ductile.reshard(tmp_path / "one", tmp_path / "two", 2)
    return folder, json.loads((folder / "manifest.json").read_text())["contents"], (model, optimizer, window)


@pytest.mark.parametrize(
    ("small", "trials"),
    [("fixed", 300), *(pytest.param(sums, 1500, marks=pytest.mark.slow) for sums in ("float", "fixed"))],
    indirect=["small"],
)
def test_a_manifest_with_anything_changed_is_used_or_refused(small, trials):
    folder, contents, state = small
    rng, outcomes = random.Random(0), Counter()
    for _ in range(trials):
        mutate(changed := copy.deepcopy(contents), rng)
        (folder / "manifest.json").write_bytes(sealed(changed, 2 if contents["window"]["fixed"] else 1))
        try:
            checkpoint = Checkpoint(folder)
            for key in checkpoint.stored:
                checkpoint.tensor(key)
            checkpoint.attachments()
            json.dumps(summarise(checkpoint))
            assert ductile.diff(folder, folder) == []
            ductile.load(folder, *state)
            outcomes["used"] += 1
        except InputError as error:
            assert len(str(error)) < 10_000
            outcomes["refused"] += 1
            outcomes["at the checksum"] += "manifest.json is damaged: it fails its checksum" in str(error)
    assert outcomes["used"] > trials / 30 and outcomes["refused"] > trials / 3 and not outcomes["at the checksum"]


def many_replicas(contents):
    names = [f"p{n}" for n in range(1000)]
    parameters = dict.fromkeys(names, contents["parameters"]["bias"])
    window, shards = contents["window"] | {"present": names}, contents["shards"][:1] * 10_000
    return {"ranks": 10_000, "replicas": 10_000, "parameters": parameters, "window": window, "shards": shards}


def with_shape(shape):
    return lambda contents: {"buffers": {"counts": contents["buffers"]["counts"] | {"shape": shape}}}


HOSTILE = {
    "2 shard files for 1000000000000 ranks": lambda _: {"ranks": 10**12},
    "does not divide 2 ranks": lambda _: {"replicas": 10**12},
    "must divide the 2 shard ranks": lambda _: {"ownership": {"degree": 10**12, "layers": {}}},
    "pending sums together": lambda contents: many_replicas(contents) | {"optimizer": None},
    "too small for the": with_shape([2**40]),
    "does not fit in 64 bits": with_shape([2**40, 2**40]),
    "has 100000 dims": with_shape([2**62] * 100_000),
    "impossible size": lambda contents: {"shards": [{"size": -1, "digest": ""}] * 2},
    "not a plain relative path": lambda contents: {"attachments": {"../../x": contents["attachments"]["a"]}},
    "has over 2,097,152 values": lambda _: {"extra": {"x": [[]] * 1_100_000}},
}


@pytest.mark.parametrize("message", HOSTILE)
def test_a_manifest_that_claims_too_much_is_refused_in_bounded_memory(small, message):
    _, contents, _ = small
    data = sealed(contents | HOSTILE[message](contents))
    with at_most(32), pytest.raises(DamagedError, match=message):
        decode_manifest(data, Path("manifest.json"))


def test_a_size_that_only_the_manifest_claims_is_never_allocated(small):
    folder, contents, _ = small
    shards = [seal | {"size": 2**60} for seal in contents["shards"]]
    (folder / "manifest.json").write_bytes(sealed(contents | with_shape([2**50])(contents) | {"shards": shards}))
    with pytest.raises(DamagedError, match="does not hold the tensors that the manifest lists"):
        Checkpoint(folder).tensor("buffers/counts")


def test_a_flipped_bit_around_the_contents_of_a_manifest_is_damage_and_not_a_later_version(small):
    good = (small[0] / "manifest.json").read_bytes()
    for index in range(good.index(b'"ranks"') * 8):
        bad = bytearray(good)
        bad[index // 8] ^= 1 << index % 8
        with pytest.raises(DamagedError):
            decode_manifest(bytes(bad), Path("manifest.json"))


def test_a_manifest_that_could_not_be_read_back_is_not_written(small, tmp_path):
    with pytest.raises(InputError, match="could not be read back"):
        ductile.save(tmp_path / "large", small[2][0], extra={"x": "," * 2_200_000})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "two"]


def with_header(text, body, checksums):
    raw = len(text).to_bytes(8, "little") + text
    return raw + body + checksums + xxhash.xxh3_128_digest(raw + checksums)


@pytest.mark.parametrize("trials", [300, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_header_with_anything_changed_is_read_or_refused(tmp_path, trials):
    tensors = {"a": torch.ones(2, 3), "none": torch.ones(0, 3), "b": torch.ones(2, dtype=torch.bfloat16)}
    write_tensors(path := tmp_path / "file", tensors, {"note": "x"})
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    table, rng, outcomes = json.loads(data[8:end]), random.Random(0), Counter()
    with at_most(32):
        for _ in range(trials):
            mutate(changed := copy.deepcopy(table), rng)
            path.write_bytes(with_header(json.dumps(changed).encode(), data[end:-32], data[-32:-16]))
            try:
                file = TensorFile(path)
                file.verify()
                for name in list(file.header.entries)[:-1]:
                    file.tensor(name)
                outcomes["read"] += 1
            except DamagedError as error:
                outcomes["refused"] += 1
                outcomes["at the digest"] += "were altered" in str(error)
    assert outcomes["read"] > 0.03 * trials and outcomes["refused"] > trials / 2 and not outcomes["at the digest"]


@pytest.mark.parametrize("text", [b"[" * 1_000_000, b'{"a":' * 200_000, b"[" + b"{}," * 2_000_000 + b"0]"], ids=len)
def test_deep_or_crowded_json_is_refused_in_bounded_memory(tmp_path, text):
    (tmp_path / "file").write_bytes(with_header(text, b"", b""))
    (tmp_path / "manifest.json").write_bytes(text)
    with at_most(32):
        with pytest.raises(DamagedError, match="file is damaged"):
            TensorFile(tmp_path / "file")
        with pytest.raises(DamagedError, match=r"manifest\.json is damaged"):
            Checkpoint(tmp_path)
