import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ductile
from ductile import Checkpoint, DamagedError, InputError
from ductile.checkpoint.manifest import decode_manifest, read_manifest
from ductile.files.writer import Seal
from tests.checkpoint.scenario import files_of, flip, train_to_the_end, train_to_the_middle


@pytest.mark.parametrize(("old", "new"), [(2, 3), (4, 1), (1, 4), (3, 3)])
def test_resharding_writes_the_very_files_that_those_ranks_saved(originals, tmp_path, old, new):
    before, seen = files_of(originals / str(old)), []
    ductile.reshard(originals / str(old), tmp_path / "new", new, lambda done, total: seen.append(done / total))
    assert files_of(tmp_path / "new") == files_of(originals / str(new))
    assert files_of(originals / str(old)) == before
    assert seen == sorted(seen) and seen[-1] == 1


@pytest.mark.parametrize("many", [128, pytest.param(1024, marks=pytest.mark.slow)])
def test_a_checkpoint_resharded_to_many_ranks_and_back_is_unchanged(saved, tmp_path, many):
    ductile.reshard(saved, tmp_path / "many", many)
    ductile.reshard(tmp_path / "many", tmp_path / "back", 2)
    assert files_of(tmp_path / "back") == files_of(saved)
    assert (tmp_path / "many/manifest.json").stat().st_size < 120_000


def swap(folder, _):
    first, second = folder / "shard-00000.safetensors", folder / "shard-00001.safetensors"
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def edit(folder, old, new):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace(old, new, 1))


SHARD = "shard-00001.safetensors"
DAMAGE = {
    "shard-00001.safetensors is missing": lambda folder, _: (folder / SHARD).unlink(),
    "shard-00001.safetensors is damaged: it is cut short": lambda folder, _: os.truncate(folder / SHARD, 30_000),
    "shard-00001.safetensors is foreign": lambda folder, originals: shutil.copy(originals / "3" / SHARD, folder),
    "shard-00000.safetensors is mixed up: it holds what shard-00001": swap,
    "shard-00001.safetensors is damaged: .* fails its checksum": lambda folder, _: flip(folder / SHARD, 30_000),
    "a.txt is damaged": lambda folder, _: flip(folder / "attachments/notes/a.txt", 0),
    "manifest.json is damaged: it fails its checksum": lambda folder, _: edit(folder, '"row": 5', '"row": 6'),
    "manifest.json has the unknown format version 99": lambda folder, _: edit(folder, '"version": 1', '"version": 99'),
    "it has no manifest.json": lambda folder, _: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused_by_name_and_nothing_is_written(saved, originals, tmp_path, message):
    DAMAGE[message](saved, originals)
    with pytest.raises(InputError, match=message):
        ductile.reshard(saved, tmp_path / "new", 3)
    assert list(tmp_path.iterdir()) == [saved]
    with pytest.raises(InputError, match=message):
        raise DamagedError(Checkpoint(saved).verify()[0])


def test_an_existing_destination_or_one_inside_the_source_is_refused(saved, originals):
    before = files_of(originals / "3")
    with pytest.raises(InputError, match="3 already exists"):
        ductile.reshard(saved, originals / "3", 3)
    with pytest.raises(InputError, match="inside the source"):
        ductile.reshard(saved, saved / "new", 3)
    assert files_of(originals / "3") == before


def test_diff_sees_no_layout_and_every_changed_bit(alone, originals, tmp_path):
    assert ductile.diff(originals / "2", originals / "3") == []
    model, optimizer, window = train_to_the_middle(alone)
    model.pieces["blocks.0.norm.bias"][3] = -0.0
    model.pieces["blocks.2.norm.weight"][:2] += 0.5
    ductile.save(tmp_path / "changed", model, optimizer, window, extra={"row": 6, "about": "ignored"})
    assert [(d.key, d.description, d.largest) for d in ductile.diff(originals / "4", tmp_path / "changed")] == [
        ("row", "5 and 6", None),
        ("weights/blocks.0.norm.bias", "1 of 38 values, by at most 0", 0.0),
        ("weights/blocks.2.norm.weight", "2 of 38 values, by at most 0.5, 0.115 of the first's norm", 0.5),
    ]
    train_to_the_end(model, optimizer, window)
    ductile.save(tmp_path / "later", model, optimizer, window)
    later = {d.key: d.description for d in ductile.diff(originals / "4", tmp_path / "later")}
    assert later["window.totals.microbatches"] == "3 and 0"
    assert later["optimizer.clocks.embed.weight"] == "1 and 2"
    assert (later["window/embed.weight"], later["optimizer/exp_avg/blocks.2.gain"]) == (
        "only in the first",
        "only in the second",
    )


def test_any_logical_tensor_can_be_read_without_ranks(alone, saved):
    model, _, window = train_to_the_middle(alone)
    checkpoint = Checkpoint(saved)
    assert torch.equal(checkpoint.tensor("weights/blocks.1.up.weight"), model.full_tensor("blocks.1.up.weight"))
    assert torch.equal(checkpoint.tensor("window/embed.weight").flatten(), window.record().gradients["embed.weight"])


def test_an_attachment_cannot_leave_the_folder(saved):
    manifest = replace(read_manifest(saved), attachments={"../../secret": Seal(1, "0")})
    with pytest.raises(DamagedError, match="not a plain relative path"):
        decode_manifest(manifest.encode(), Path("manifest.json"))


@pytest.mark.parametrize("data", [b"", b"[" * 200_000, b"\xff", b"{}", b"null"])
def test_a_file_that_is_no_manifest_is_refused(data):
    with pytest.raises(DamagedError, match=r"manifest\.json is damaged"):
        decode_manifest(data, Path("manifest.json"))
