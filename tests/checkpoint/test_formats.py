"""What each released format version stored still opens, whole. The fixtures are never regenerated."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import xxhash

import ductile
from tests.support import tiny
from tests.support.paths import FORMAT_1, FORMAT_2
from tests.support.runs import train_here

EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def digests(checkpoint):
    tensors = {key: checkpoint.tensor(key).flatten().view(torch.uint8) for key in checkpoint.stored}
    return {key: xxhash.xxh3_64_hexdigest(tensor.numpy().tobytes()) for key, tensor in tensors.items()}


def test_every_tensor_of_a_version_1_checkpoint_is_read_and_resharded(tmp_path):
    checkpoint = ductile.Checkpoint(FORMAT_1 / "checkpoint")
    assert checkpoint.verify() == []
    assert digests(checkpoint) == EXPECTED["digests"]
    assert digests(ductile.Checkpoint(ductile.reshard(checkpoint.folder, tmp_path / "two", 2))) == EXPECTED["digests"]
    assert tiny.load_model(ductile.export(checkpoint.folder, tmp_path / "exported")).config.model_type == "deepseek_v3"


def test_a_version_1_run_resumes_inside_its_window(alone, tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_1)
    said = train_here(alone, Path("recipe.yaml"), [f"output={tmp_path}", "checkpoint.resume_from=checkpoint"])
    assert "Resuming inside step 2, after microbatch 3" in said
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    for key in ("loss", "grad_norm", "weight"):  # to rounding, since the machine and the libraries may differ
        assert [line[key] for line in lines] == pytest.approx(EXPECTED[key], rel=1e-4)


@pytest.mark.parametrize("kind", [ductile.WindowRecord, ductile.OptimizerRecord, ductile.StorageRecord])
def test_version_1_records_load(kind):
    record = kind.load(FORMAT_1 / f"{kind.__name__}.safetensors")
    if kind is ductile.OptimizerRecord:
        assert (record.states["w"].clock, record.states["w"].tensors["exp_avg"].tolist()) == (1, [0.5, 1.0])
    elif kind is ductile.WindowRecord:
        assert (record.header.totals.weight, record.gradients["w"].tolist()) == (0.25, [1.0, 2.0])
    else:
        assert (record.header.architecture, record.pieces["w"].tolist()) == ("Module", [3.0, 4.0])


def test_a_version_1_run_of_adapters_on_nf4_with_two_replicas_resumes_and_merges(alone, tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_1 / "adapters")
    said = train_here(alone, Path("recipe.yaml"), [f"output={tmp_path / 'run'}", "checkpoint.resume_from=checkpoint"])
    assert "Resuming inside step 2, after microbatch 3" in said
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    for key, values in json.loads(Path("expected.json").read_text()).items():
        assert [line[key] for line in lines] == pytest.approx(values, rel=1e-4)
    assert (
        tiny.load_model(ductile.export("checkpoint", tmp_path / "merged", merge=True)).config.model_type == "qwen3_moe"
    )


def train_in(group, folder, overrides):
    with contextlib.chdir(folder):
        return train_here(group, Path("recipe.yaml"), overrides)


def test_a_version_1_window_of_two_replicas_goes_on_with_float_sums(ranks, tmp_path):
    overrides = [f"output={tmp_path}", "checkpoint.resume_from=checkpoint", "layout.replicas=2"]
    said = ranks.run(2, train_in, FORMAT_1 / "adapters", overrides)[0]
    assert "Finished 3 steps" in said and "sums" not in said
    checkpoint = ductile.Checkpoint(tmp_path)
    assert (checkpoint.manifest.version, checkpoint.extra["about"]["recipe"]["sums"]) == (1, "float")


def test_a_version_2_window_of_two_replicas_is_read_folded_and_resumed(alone, tmp_path):
    checkpoint, expected = (
        ductile.Checkpoint(FORMAT_2 / "checkpoint"),
        json.loads((FORMAT_2 / "expected.json").read_text()),
    )
    assert (checkpoint.manifest.version, checkpoint.verify(), digests(checkpoint)) == (2, [], expected.pop("digests"))
    assert ductile.diff(ductile.reshard(checkpoint.folder, tmp_path / "one", 1, replicas=1), checkpoint.folder) == []
    said = train_in(
        alone, FORMAT_1, [f"output={tmp_path / 'run'}", f"checkpoint.resume_from={checkpoint.folder}", "steps=5"]
    )
    assert "Resuming inside step 4, after microbatch 3" in said
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert {key: lines[-1][key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("fixture", "version"), [(FORMAT_1, 2), (FORMAT_2, 1), (FORMAT_2, 3), (FORMAT_2, 6)])
def test_an_altered_version_is_damage(tmp_path, fixture, version):
    manifest = shutil.copytree(fixture / "checkpoint", tmp_path / "checkpoint") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": version}))
    with pytest.raises(ductile.DamagedError, match=f"version {version}"):
        ductile.Checkpoint(manifest.parent)


def test_version_1_adapter_records_and_reduction_progress_load(alone):
    module = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
    torch.nn.init.ones_(module[0].weight)
    progress = ductile.ReductionProgress.load(FORMAT_1 / "adapters/ReductionProgress.safetensors", module)
    assert (progress.totals, progress.gradients["0.weight"].tolist()) == ((4,), [[0.25, 0.5]])
    ductile.adapt(module, ductile.Lora(1, targets=["0"]), {"0": "nf4"})
    model = ductile.shard(module, alone)
    model.load(ductile.AdapterRecord.load(FORMAT_1 / "adapters/AdapterRecord.safetensors"))
    assert model.pieces["0.lora_B"].tolist() == [3.0]
