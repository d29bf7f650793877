"""Checkpoints, records and commands against a real S3 server."""

# ruff: noqa: F811

import itertools
import json
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest
import torch

import ductile
from ductile import Checkpoint, DamagedError, History, InputError, StorageError
from ductile.checkpoint.history import mark_unfinished
from ductile.files import sink, store
from ductile.files.durable import exists, locate, read_file, remove_file, replace_file, require_writable
from tests.checkpoint.scenario import files_of, load_and_train, train_and_save
from tests.support.paths import FORMAT_1
from tests.support.proxy import FAULTS, proxy_for
from tests.support.s3 import environment_for, s3, s3_server  # noqa: F401
from tests.support.toy import assert_same_bits


@pytest.fixture(scope="module")
def shared_proxy(s3_server):
    with proxy_for(s3_server) as server:
        yield server


@pytest.fixture
def proxy(s3, shared_proxy, monkeypatch):
    """Between Ductile and the server. Ductile makes its usual attempts, but does not pause."""
    for name, value in environment_for(shared_proxy.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(store, "PAUSES", [0] * len(store.PAUSES))
    shared_proxy.requests, shared_proxy.fault = [], lambda request: None
    return shared_proxy


def open_uploads(s3):
    return s3.client.list_multipart_uploads(Bucket=s3.name).get("Uploads", [])


def test_ranks_save_the_same_files_as_on_a_disk_and_another_count_loads_them(ranks, s3, originals):
    unbroken = ranks.run(2, train_and_save, f"{s3.url}/saved")[0]
    assert s3.files("saved") == files_of(originals / "2")
    assert_same_bits(ranks.run(3, load_and_train, f"{s3.url}/saved")[-1], unbroken)


def test_a_small_file_is_never_read_stale(s3):
    location = locate(f"{s3.url}/run/") / "note"
    assert (str(location), location.name, location.parent) == (f"{s3.url}/run/note", "note", locate(f"{s3.url}/run"))
    assert (read_file(location), exists(location), exists(location.parent)) == (None, False, False)
    for data in (b"", b"ours"):
        replace_file(location, data)
        assert s3.get("run/note") == read_file(location) == data
    s3.put("run/note", b"another host's")
    assert (read_file(location), exists(location), exists(location.parent)) == (b"another host's", True, True)
    remove_file(location)
    remove_file(location)
    assert not exists(location)


def test_a_store_that_cannot_be_used_is_bad_input(s3, monkeypatch):
    require_writable(locate(f"{s3.url}/run"))
    require_writable(locate(s3.url))
    assert s3.names() == []
    with pytest.raises(InputError, match="s3://absent/run: its bucket does not exist"):
        require_writable(locate("s3://absent/run"))
    with pytest.raises(InputError, match="its bucket does not exist"):
        ductile.Checkpoint("s3://absent/run")
    with pytest.raises(InputError, match="run does not exist"):
        ductile.Checkpoint(f"{s3.url}/run")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match=r"Unable to locate credentials$"):
        require_writable(locate(f"{s3.url}/run"))


def test_the_history_deletes_only_what_ductile_wrote(s3, saved):
    history = History(f"{s3.url}/run")
    names = [f"run/checkpoints/{history.path(step).name}" for step in range(6)]
    for name in names:
        s3.upload(saved, name)
    theirs = [f"{names[0]}/attachments/mine.txt", f"{names[0]}/notes", "run/checkpoints/notes"]
    for key in theirs:
        s3.put(key, b"mine")
    for step in (2, 3, 4):
        mark_unfinished(history.path(step))
    s3.delete(f"{names[4]}/manifest.json")
    s3.delete(f"{names[5]}/manifest.json")
    assert history.all() == [history.path(step) for step in range(4)]
    assert history.set_aside(history.path(3), "damaged") == history.folder / f"{history.path(3).name}.damaged-1"
    assert s3.files(f"{names[3]}.damaged-1") == files_of(saved)
    history.prune(1)
    assert [s3.get(key) for key in theirs] == [b"mine"] * 3
    history.tidy()
    assert {key.split("/")[2] for key in s3.names()} == {
        name.split("/")[2]
        for name in (
            f"{names[0]}.incomplete-1",
            names[2],
            f"{names[3]}.damaged-1",
            f"{names[5]}.incomplete-1",
            theirs[2],
        )
    }
    assert s3.files(f"{names[0]}.incomplete-1") == {"attachments/mine.txt": b"mine", "notes": b"mine"}
    assert ductile.Checkpoint(f"{s3.url}/run").verify() == []


def test_every_command_takes_urls_and_gives_what_it_gives_on_a_disk(s3, command, tmp_path):
    local, run = FORMAT_1 / "checkpoint", f"{s3.url}/run"
    source = s3.upload(local, "run/checkpoints/step-00000001-microbatch-0003")
    assert json.loads(command("inspect", run, "--json")[1])["path"] == source
    assert command("verify", run)[1].startswith(f"{source} is whole")
    for name, options in (("export", ()), ("reshard", ("--ranks", 2))):
        assert command(name, run, f"{s3.url}/{name}", *options)[0] == 0
        assert command(name, local, tmp_path / name, *options)[0] == 0
        assert s3.files(name) == files_of(tmp_path / name)
        code, _, said = command(name, local, f"{s3.url}/{name}", *options)
        assert (code, "already exists" in said, s3.files(name)) == (2, True, files_of(tmp_path / name))
    assert command("diff", f"{s3.url}/reshard", local)[:2] == (0, "Same bits\n")
    assert "inside the source" in command("reshard", run, f"{source}/new", "--ranks", 2)[2]
    s3.put("run/metrics.jsonl", b'{"step": 1, "loss": 2.5}\n{"step": 2, "loss": 2.25}\n')
    assert command("report", run)[0] == command("report", run, "--output", f"{s3.url}/page.html")[0] == 0
    assert b"<svg" in s3.get("run/report.html") == s3.get("page.html")


@pytest.mark.slow
def test_inspecting_and_verifying_a_url_do_not_import_transformers(s3):
    source = s3.upload(FORMAT_1 / "checkpoint", "saved")
    script = "import sys; from ductile.cli.checkpoints import *; inspect(sys.argv[1]); verify(sys.argv[1]); "
    said = subprocess.check_output([sys.executable, "-c", script + "print('transformers' in sys.modules)", source])
    assert b"is whole" in said and said.endswith(b"False\n")


def test_a_record_is_saved_to_a_url_and_loaded_from_it(s3, tmp_path):
    record = ductile.WindowRecord.load(FORMAT_1 / "WindowRecord.safetensors")
    record.save(f"{s3.url}/record")
    record.save(tmp_path / "record")
    assert s3.get("record") == (tmp_path / "record").read_bytes()
    assert_same_bits(ductile.WindowRecord.load(f"{s3.url}/record").gradients, record.gradients)


def test_another_kind_of_store_serves_too(saved, tmp_path):
    history = History(f"memory://{tmp_path.name}")
    for step in (1, 2):
        ductile.reshard(saved, history.path(step), 3)
    history.prune(1)
    history.tidy()
    assert not exists(history.path(1))
    moved = history.set_aside(history.path(2), "kept")
    assert history.all() == []
    assert files_of(ductile.reshard(moved, tmp_path / "back", 2)) == files_of(saved)


def test_a_missing_cut_or_altered_object_is_damage(s3, saved):
    source, key = s3.upload(saved, "saved"), "saved/shard-00001.safetensors"
    data = s3.get(key)
    flipped = data[:30_000] + bytes([data[30_000] ^ 1]) + data[30_001:]
    for bad, message in ((flipped, "fails its checksum"), (data[:30_000], "cut short"), (b"", "cut short")):
        s3.put(key, bad)
        assert message in Checkpoint(source).verify()[0]
    s3.delete(key)
    with pytest.raises(DamagedError, match=f"{key} is missing"):
        Checkpoint(source).check_files()


def load_layers(group, path, sizes, save=False):
    torch.manual_seed(save)
    model = ductile.shard(torch.nn.Sequential(*(torch.nn.Linear(size, size) for size in sizes)), group)
    (ductile.save if save else ductile.load)(path, model)
    return {name: model.full_tensor(name).sum() for name in list(model.placements)[-2:]}


def test_a_load_fetches_a_ranks_own_bytes_in_few_requests(alone, ranks, s3, proxy):
    sizes = [*[8] * 100, 1500, 1500]
    expected = load_layers(alone, source := f"{s3.url}/saved", sizes, save=True)
    proxy.requests.clear()
    assert_same_bits(ranks.run(3, load_layers, source, sizes)[-1], expected)
    reads = [request for request in proxy.requests if "shard-" in request.path]
    assert len(reads) <= 3 * 8
    assert sum(request.answered_bytes for request in reads) < 1.1 * len(s3.get("saved/shard-00000.safetensors"))
    proxy.requests.clear()
    assert ductile.diff(source, source) == []  # which announces none of its reads
    assert len(proxy.requests) < 50


def test_resharding_to_a_store_keeps_only_some_of_its_files_in_memory(alone, s3, tmp_path, monkeypatch):
    load_layers(alone, tmp_path / "one", [2000], save=True)
    monkeypatch.setattr(sys.modules[ductile.reshard.__module__], "_UPLOAD_BYTES", 2 << 20)
    replace_file(locate(f"{s3.url}/first"), b"so that the client is built")
    tracemalloc.start()
    try:
        ductile.reshard(tmp_path / "one", f"{s3.url}/many", 32)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20  # half of the checkpoint
    finally:
        tracemalloc.stop()
    assert s3.files("many") == files_of(ductile.reshard(tmp_path / "one", tmp_path / "many", 32))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_save_and_a_load_outlast_a_fault_in_every_kind_of_request(alone, s3, proxy, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(sink, "PART_BYTES", 4096)
    seen = Counter()

    def first_time(request):
        seen[request.method, request.path] += 1
        return fault if seen[request.method, request.path] == 1 else None

    proxy.fault = first_time
    expected = load_layers(alone, f"{s3.url}/saved", [40], save=True)
    assert_same_bits(load_layers(alone, f"{s3.url}/saved", [40]), expected)
    load_layers(alone, tmp_path / "saved", [40], save=True)
    assert s3.files("saved") == files_of(tmp_path / "saved")
    assert any("partNumber=2" in path for _, path in seen)


@pytest.mark.parametrize(
    "fault", ["503", *(pytest.param(f, marks=pytest.mark.slow) for f in ("dropped", "answer cut"))]
)
def test_a_store_that_stays_down_is_a_storage_error_and_never_damage(s3, proxy, saved, fault):
    s3.upload(saved, "run/checkpoints/step-00000001-microbatch-0000")
    for failing in ("prefix=run%2Fcheckpoints", "manifest.json", "shard-00001"):
        proxy.requests.clear()
        proxy.fault = lambda request, failing=failing: (
            fault if failing in request.path and request.method == "GET" else None
        )
        with pytest.raises(StorageError, match=r"could not read .* \(tried 7 times\)$"):
            Checkpoint(f"{s3.url}/run").verify()
        assert len(proxy.requests) < 40
    proxy.fault = lambda request: fault
    with pytest.raises(InputError, match=r"could not use .* \(tried 3 times\)$"):
        require_writable(locate(f"{s3.url}/run"))


def test_an_upload_that_fails_for_good_leaves_nothing(alone, s3, proxy):
    proxy.fault = lambda request: "503" if "partNumber=2" in request.path else None
    with pytest.raises(StorageError, match=r"could not write .*shard-00000"):
        load_layers(alone, f"{s3.url}/saved", [1500], save=True)
    assert s3.names() == open_uploads(s3) == []


def cut_off_at(proxy, count):
    """From that change on nothing reaches the store, which is all that a store sees of a crash."""
    changes = 0

    def fault(request):
        nonlocal changes
        changes += request.method not in ("GET", "HEAD")
        return "503" if changes > count else None

    proxy.fault = fault
    return lambda: changes > count


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_a_crash_at_any_request_of_a_save_and_a_prune_leaves_a_checkpoint_that_loads(
    alone, s3, proxy, tmp_path, monkeypatch, stride
):
    monkeypatch.setattr(store, "PAUSES", ())
    monkeypatch.setattr(sink, "PART_BYTES", 4096)
    model, steps = ductile.shard(torch.nn.Linear(40, 40), alone), []
    ductile.save(tmp_path / "old", model, extra={"step": 1}, attachments={"a": b"a"})
    for count in itertools.count(stride - 1, stride):
        history = History(run := f"{s3.url}/{count}")
        s3.upload(tmp_path / "old", f"{count}/checkpoints/{history.path(1).name}")
        crashed = cut_off_at(proxy, count)
        try:
            ductile.save(history.path(2), model, extra={"step": 2}, attachments={"a": b"a"})
            history.prune(1)
        except StorageError:
            assert crashed()
        proxy.fault = lambda request: None
        assert all(Checkpoint(path).verify() == [] for path in history.all())
        steps.append(ductile.load(run, model)["step"])
        history.tidy()
        assert {key.split("/")[2] for key in s3.names()} == {path.name for path in history.all()}
        assert open_uploads(s3) == []
        for key in s3.names():
            s3.delete(key)
        if not crashed():
            break
    assert steps == sorted(steps)
    assert steps.count(1) >= 7 // stride and steps.count(2) >= 6 // stride


def test_an_export_is_no_model_until_it_is_whole_and_can_be_run_again(s3, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PAUSES", ())
    whole = files_of(ductile.export(FORMAT_1 / "checkpoint", tmp_path / "whole"))
    cut_off_at(proxy, len(whole))  # the marker, and all files but one
    with pytest.raises(StorageError):
        ductile.export(FORMAT_1 / "checkpoint", f"{s3.url}/model")
    assert whole.keys() - s3.files("model").keys() == {"config.json"}
    proxy.fault = lambda request: None
    ductile.export(FORMAT_1 / "checkpoint", f"{s3.url}/model")
    assert s3.files("model") == whole


def test_a_web_server_is_a_source_and_its_failure_is_not_damage(s3, proxy, saved):
    s3.upload(saved, "saved")
    for key in s3.names():
        s3.client.put_object_acl(Bucket=s3.name, Key=key, ACL="public-read")
    source = f"{proxy.endpoint}/{s3.name}/saved"
    assert ductile.diff(source, saved) == []
    with pytest.raises(InputError, match="read-only"):
        ductile.reshard(saved, f"{source}-again", 2)
    proxy.fault = lambda request: "503" if "shard-" in request.path else None
    with pytest.raises(StorageError, match="503"):
        Checkpoint(source).verify()
