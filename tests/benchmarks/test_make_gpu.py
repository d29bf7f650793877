"""`make gpu` must work the first time that it meets a GPU. Nothing here is timed, and the figures are made up."""

import os
import subprocess
import sys
import zipfile
from dataclasses import asdict

import psutil
import pytest
import torch
import torch.nn.functional as F
import transformers

from benchmarks import ROOT
from benchmarks.gpu import PART_SECONDS, PARTS, checks, summary, verdict, wheels
from benchmarks.gpu import __main__ as command
from benchmarks.gpu.children import inputs
from benchmarks.gpu.children.profile import covered
from benchmarks.gpu.jobs import PEERS, TIMED_STEPS, WARM_UP_STEPS, job_of
from benchmarks.gpu.part import Part, Setting, read_records, write_records
from benchmarks.page import gpu as page
from benchmarks.peers import packed_attention
from ductile.data.packing import best_fit

H100_BYTES = 81559 * 2**20
HOST = {"gpus": 1, "cores": 2, "processor": "a GPU", "gpu_bytes": H100_BYTES, "peak_flops": 1e15, "versions": {}}
STEPS = WARM_UP_STEPS + TIMED_STEPS


def side(name, role, seconds, memory=100, fall=0.1, steps=STEPS, tokens=4095):
    """Its warm-up and one of its timed steps are slow."""
    times = [9.0] * (WARM_UP_STEPS + 1) + [seconds] * STEPS
    lines = [
        {"loss": 9 - fall * step, "tokens": tokens, "seconds": times[step], "peak_memory_mb": memory}
        for step in range(steps)
    ]
    return {"name": name, "role": role, "options": [], "fault": "it crashed" * (steps < STEPS), "steps": lines}


def record_of(*sides, rehearsal=False):
    result = {"job": asdict(job_of("dense", "", 1, H100_BYTES)), "step_flops": 5e14, "sides": [*sides]}
    facts = {"part": "dense", "rehearsal": rehearsal, "finished": True, "faults": [], "seconds": 1, "host": HOST}
    return facts | {"result": result}


OURS, INEXACT = side("Ductile", "ours", 1.0), side("inexact", "inexact", 0.8, memory=50)


def test_targets_are_judged_against_the_fastest_peer_that_finished():
    peers = side("slow", "peer", 3, memory=50), side("fast", "peer", 1.25, 200), side("cut", "peer", 0.1, steps=4)
    result = record_of(OURS, INEXACT, *peers)["result"]
    assert verdict.judge(result) == [
        verdict.Verdict("fast", "peer", 1.1, 1.25, 0.5, ()),
        verdict.Verdict("inexact", "inexact", 0.9, 0.8, 2.0, ("speed",)),
    ]
    assert verdict.faults(result) == []
    assert {"tokens_a_second": 8 * 4096, "mfu": 0.5}.items() <= verdict.figures(OURS, result, HOST).items()


@pytest.mark.parametrize(
    ("peer", "miss"),
    [
        (side("peer", "peer", 1.09), "speed"),
        (side("peer", "peer", 2, memory=99), "memory"),
        (side("peer", "peer", 2, fall=0), "loss"),
        (side("peer", "peer", 2, tokens=4096), "loss"),
    ],
)
def test_a_miss_is_named_and_other_work_is_a_fault(peer, miss):
    record = record_of(OURS, peer)
    assert verdict.judge(record["result"])[0].misses == (miss,)
    assert bool(verdict.faults(record["result"])) == (miss == "loss")
    assert f"MISSED ({miss})" in summary.text([record])


def test_a_benchmark_fails_without_ductile_or_without_any_peer():
    cut = record_of(side("Ductile", "ours", 1, steps=1), side("peer", "peer", 1, steps=0))["result"]
    assert (verdict.judge(cut), verdict.faults(cut)) == ([], ["Ductile did not finish: it crashed", "no peer finished"])


def test_the_page_shows_stored_figures_and_never_a_rehearsals(tmp_path):
    assert "Nothing has been measured on a GPU" in page.section(page.load(tmp_path / "stored"))
    sides = OURS, side("peer", "peer", 1.5), side("other", "peer", 1, steps=0)
    write_records(tmp_path, {"dense": record_of(*sides, rehearsal=True)})
    with pytest.raises(ValueError, match="from a rehearsal"):
        page.store(tmp_path, tmp_path / "stored")
    assert not (tmp_path / "stored").exists()
    write_records(tmp_path, {"dense": record_of(*sides)})
    page.store(tmp_path, tmp_path / "stored")
    text = page.section(page.load(tmp_path / "stored"))
    assert "Nothing has been measured" not in text
    assert all(
        part in text for part in ("| 1.50x, 1.00x | not measured |", "| Ductile | 32,768 |", "no result: it crashed")
    )


@pytest.mark.parametrize(("name", "billions"), [("dense", 1.236), ("moe", 3.115), ("lora", 5.607)])
def test_the_models_have_their_real_sizes(name, billions):
    job = job_of(name, "", 1, H100_BYTES)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**job.config))
    assert round(model.num_parameters() / 1e9, 3) == billions


@pytest.mark.parametrize(("ranks", "memory"), [(1, H100_BYTES), (8, H100_BYTES), (2, None)])
def test_packed_documents_fill_a_steps_rows_exactly(ranks, memory):
    lengths = inputs.document_lengths(job := job_of("packed", "", ranks, memory))
    assert [sum(lengths[index] for index in row) for row in best_fit(lengths, job.length)] == [
        job.length
    ] * job.step_rows
    assert len(lengths) > 2 * job.step_rows


def test_flops_are_six_a_weight_and_attention_within_documents():
    job = job_of("packed", "", 1, H100_BYTES)
    weights = 16 * 2048 * (2 * 2048 + 2 * 512 + 3 * 8192) + 2048 * 128_256
    expected = 8 * 4096 * 6 * weights + 16 * 32 * 6 * 2048 * 1024**2
    assert inputs.step_flops(job, transformers.AutoConfig.for_model(**job.config), [1024] * 32) == expected


def documents_alone(query, key, value, edges, _, longest, __, *, window_size, **options):
    """Stands in for `varlen_attn`, which needs CUDA."""
    assert window_size == (-1, 0) and longest >= edges.diff().max()
    parts = zip(
        *(heads.transpose(0, 1).split(edges.diff().tolist(), dim=1) for heads in (query, key, value)), strict=True
    )
    return torch.cat([F.scaled_dot_product_attention(*p, is_causal=True, **options) for p in parts], 1).transpose(0, 1)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("option", ["varlen", pytest.param("flex", marks=pytest.mark.slow)])
@torch.no_grad()
def test_the_peers_attention_keeps_documents_apart(option, monkeypatch):
    monkeypatch.setattr(packed_attention.varlen, "varlen_attn", documents_alone)
    config = transformers.AutoConfig.for_model(**job_of("packed", "", 1, None).config)
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(256, (1, 20))
    expected = torch.cat([model(document).logits for document in ids.split([7, 13], dim=1)], dim=1)
    model.set_attn_implementation(packed_attention.implementation([option]))
    row, _ = packed_attention.arguments([[7, 13], [5, 5, 10]], [option], torch.device("cpu"))
    torch.testing.assert_close(model(ids, use_cache=False, **row).logits, expected)


def test_overlapping_kernels_count_once_towards_the_busy_time():
    assert covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


def test_only_this_pythons_wheels_are_unpacked(tmp_path):
    for name, version in (("ours", "{}.{}".format(*sys.version_info)), ("other", "3.0")):
        (tmp_path / version).mkdir()
        with zipfile.ZipFile(tmp_path / version / f"{name}.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    wheels.unpack(tmp_path / "packages", tmp_path)
    assert os.listdir(tmp_path / "packages") == ["ours.py"]


@pytest.fixture
def part(tmp_path):
    return Part("kernels", Setting(tmp_path, tmp_path, dict(os.environ), HOST, ranks=1), PART_SECONDS)


def test_a_child_is_ended_with_its_own_children_and_keeps_what_it_wrote(part, tmp_path):
    script = f"""if True:
        import pathlib, subprocess, sys, time
        rank = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"], start_new_session=True)
        print(rank.pid, flush=True)
        pathlib.Path({str(tmp_path / "ready")!r}).touch()
        time.sleep(200)"""
    ended = part.run("a launcher", ["-c", script], 200, enough=(tmp_path / "ready").exists)
    assert ended.fault is None
    assert not psutil.pid_exists(rank := int(ended.output)) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE


def test_a_hang_and_a_crash_are_recorded(part, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.part._LEAST_SECONDS", 0.1)
    assert part.run("a hang", ["-c", "import time; time.sleep(200)"], 0.2).fault == "it ran out of time"
    assert part.run("too late", ["-c", ""], 0).fault == "there was no time left for it"
    script = "from benchmarks.gpu.findings import note; note(name='a', outcome='passed', seconds=0); 1 / 0"
    checks._record(part, "tests", *part.collect("a crash", ["-c", script], 200))
    saved = read_records(part.setting.out)["kernels"]
    assert (saved["faults"], saved["result"]["tests"]["counts"]) == (["tests: it exited with 1"], {"passed": 1})
    assert "ZeroDivisionError" in saved["result"]["tests"]["output"]


def test_a_part_that_raises_costs_no_other_part(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(command, "_describe_host", lambda environment: HOST)
    monkeypatch.setattr(command, "_WORK", dict.fromkeys(PARTS, lambda part: None) | {"kernels": lambda part: 1 / 0})
    assert command.main(["--out", str(tmp_path)]) == 1
    assert sorted(os.listdir(tmp_path)) == ["log.txt", "results.json"]
    assert [*read_records(tmp_path)] == [*PARTS]
    assert capsys.readouterr().out.count("FAILED") == 1


def test_without_a_gpu_it_says_so_and_writes_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(command, "_describe_host", lambda environment: {"gpus": 0, "versions": {"torch": "2"}})
    assert command.main(["--out", str(tmp_path / "out")]) == 2
    assert "There is no GPU here" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("module", ["benchmarks.gpu", "benchmarks.gpu.wheels"])
def test_the_commands_start_on_a_python_with_no_packages(module):
    assert (
        subprocess.run([sys.executable, "-ES", "-m", module, "--help"], cwd=ROOT, capture_output=True).returncode == 0
    )


@pytest.mark.slow
@pytest.mark.timeout(4000)
@pytest.mark.parametrize("name", [*PEERS, "profile"])
def test_a_rehearsal_passes(name, tmp_path):
    """The other two parts run tests that the suite has anyway."""
    variables = f"PYTHON={sys.executable}", f"OUT={tmp_path}", f"PARTS={name}", f"RANKS={2 if name == 'moe' else 1}"
    done = subprocess.run(["make", "gpu", "REHEARSE=1", *variables], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + (tmp_path / "log.txt").read_text()
    result = read_records(tmp_path)[name]["result"]
    assert [side for side in result.get("sides", ()) if side["fault"] and "seconds" in side] == []


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_tests_that_it_names_are_collected_without_the_packages_that_a_gpu_host_may_lack():
    missing = "bitsandbytes", "boto3", "datasets", "flask", "moto", "s3fs", "tensorboard", "trl", "wandb"
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({missing})); sys.exit(pytest.main(sys.argv[1:]))"
    arguments = [sys.executable, "-c", script, "-q", "--collect-only", "-m", "gpu"]
    done = subprocess.run(arguments, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert all(name in done.stdout for name in (checks._TRIALS, *checks._TRIED_WITH_NCCL))
