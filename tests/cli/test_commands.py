import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

import ductile
from ductile.cli.durations import parse_duration
from tests.checkpoint.scenario import files_of, flip
from tests.support import tiny
from tests.support.jobs import DUCTILE, TORCHRUN, Job, run


@pytest.fixture
def runs(runs, monkeypatch):
    monkeypatch.chdir(runs.folder)
    return runs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer.lrr=1"], "unknown key optimizer.lrr. Did you mean optimizer.lr?"),
        (["lr"], "not of the form key=value"),
        (["model=./nowhere"], "the model folder ./nowhere does not exist"),
        (["data.train=nowhere.jsonl"], "the data file nowhere.jsonl does not exist"),
        (["data.eval=bad.jsonl"], "bad.jsonl, line 2: `input_ids` holds the token 500"),
        (["data.train=text.jsonl"], "has no tokenizer"),
        (["layout.tensor=2"], "does not divide 3 ranks"),
        (["layout.expert=2"], "must divide the 3 shard ranks: 1, 3"),
        (["layout.expert=3"], "layout.expert must be 1 and layout.owners null: this model has no experts"),
        (["moe.balance_loss=0.1"], "no experts that can be balanced"),
        (["freeze=['*']"], "leaves no parameter to train"),
        (["quantize=nf4"], "`quantize` needs `lora`"),
        (["optimizer={name: muon, roles: {'*.mpl.*': adamw}}"], "matches no parameter"),
        (["optimizer={name: muon, roles: {'*norm*': muon}}"], "Muon needs a matrix"),
        (["checkpoint.resume_from=nowhere"], "nowhere does not exist"),
        (["output=bad.jsonl/run"], "bad.jsonl is a file"),
        (["output=s4://bucket/run"], "s4:// is no kind of URL"),
        (["--grace", "5"], "--grace must be a time with units"),
        (["--timeout", "0s"], "--timeout must be from 1s"),
        (["--max-restarts", "-1"], "--max-restarts must not be negative"),
        (["--ranks", "0"], "--ranks must be from 1"),
        (["--time-limit", "soon"], "such as 90s"),
        (['data.train="\\e[31m"'], "\\x1b[31m does not exist"),
    ],
    ids=str,
)
def test_bad_input_gets_one_message_and_exit_2_before_anything_is_written(runs, command, arguments, message):
    tiny.write_rows(runs.folder / "bad.jsonl", [{"input_ids": [1]}, {"input_ids": [500]}])
    tiny.write_rows(runs.folder / "text.jsonl", [{"text": "a"}])
    before = sorted(runs.folder.rglob("*"))
    code, out, err = command("train", "recipe.yaml", "--ranks", 3, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert sorted(runs.folder.rglob("*")) == before


def test_a_changed_recipe_or_data_file_at_resume_exits_2_and_writes_nothing(runs, command):
    assert command("train", "recipe.yaml", "--stop-after-microbatches", 2)[0] == 0
    before = files_of(runs.folder / "run")
    code, _, err = command("train", "recipe.yaml", "seed=3", "--ranks", 2)
    assert (code, err.count("\n"), "seed was 0 and is now 3" in err) == (2, 1, True)
    tiny.write_rows(runs.data, tiny.random_rows(36))
    code, _, err = command("train", "recipe.yaml", "--ranks", 2)
    assert (code, err.count("\n"), "rows.jsonl are not those" in err) == (2, 1, True)
    assert files_of(runs.folder / "run") == before


def test_the_launcher_torchrun_and_one_process_take_turns_and_end_on_the_same_bits(runs, command):
    arguments = "train", "recipe.yaml", "--stop-after-microbatches", "8"
    # The one job of the quick tests whose processes all start as a user's do.
    code, out, err = run([*DUCTILE, *arguments, "--ranks", 2], cold=True)
    assert (code, err) == (0, "")
    assert out.count("step 1/4  loss") == 1 and "\x1b" not in out
    assert "Stopped inside step 2, after microbatch 2" in out
    code, _, err = run([*TORCHRUN, "--standalone", "--nproc-per-node=3", "-m", "ductile", *arguments])
    assert code == 0, err
    assert "Finished 4 steps" in command(*arguments)[1]
    assert command("train", "recipe.yaml", "output=unbroken")[0] == 0
    assert command("diff", "run", "unbroken") == (0, "Same bits\n", "")
    assert runs.metrics("run") == runs.metrics("unbroken")
    assert "is finished" in command("train", "recipe.yaml", "--ranks", 2)[1]


def test_damage_that_only_a_worker_finds_is_still_one_message_and_exit_2(runs):
    runs.train("run", 2, stop=8)
    flip(ductile.History("run").newest() / "shard-00001.safetensors", 50_000)
    code, _, err = run([*DUCTILE, "train", "recipe.yaml", "--ranks", 2])
    assert (code, err.count("\n")) == (2, 1)
    assert "shard-00001.safetensors is damaged" in err


def test_a_second_job_is_refused_and_a_signal_saves_the_first(runs, command):
    with Job([*DUCTILE, "train", "recipe.yaml", "steps=100000", "--ranks", 2], runs.folder / "run") as first:
        first.until_it_trains()
        for ranks in (1, 2):
            code, _, err = command("train", "recipe.yaml", "--ranks", ranks)
            assert (code, err) == (2, f"ductile: another job is using the run folder {runs.folder / 'run'}\n")
        first.process.send_signal(signal.SIGTERM)
        assert (first.wait(), first.err) == (128 + signal.SIGTERM, "")
    assert ductile.Checkpoint("run").extra["position"]["step"] == len(runs.metrics("run"))


def test_a_closed_pipe_and_a_hang_up_still_end_in_a_save(runs):
    reader, writer = os.pipe()
    with Job([*DUCTILE, "train", "recipe.yaml", "steps=100000"], runs.folder / "run", stdout=writer) as job:
        os.close(writer)
        with open(reader) as out:
            out.readline()
        seen = len(job.steps())
        job.until(lambda: len(job.steps()) > seen + 2)
        job.process.send_signal(signal.SIGHUP)
        assert job.wait() == 128 + signal.SIGHUP
    assert ductile.Checkpoint("run").extra["position"]["step"] == len(runs.metrics("run"))


def test_a_time_limit_saves_and_exits_0(runs, command):
    code, out, _ = command("train", "recipe.yaml", "steps=100000", "--time-limit", "0.2s")
    assert (code, "Stopped" in out, ductile.Checkpoint("run").verify()) == (0, True, [])
    assert parse_duration("1h30m") == 5400


def test_a_terminal_gets_a_progress_bar_with_the_time_left(runs):
    ours, theirs = pty.openpty()
    with Job([*DUCTILE, "train", "recipe.yaml"], environment={"TERM": "xterm", "COLUMNS": "120"}, stdout=theirs) as job:
        shown = b""
        while job.process.poll() is None or select.select([ours], [], [], 0)[0]:
            shown += os.read(ours, 1 << 16) if select.select([ours], [], [], 0.1)[0] else b""
    os.close(ours)
    os.close(theirs)
    assert job.wait() == 0
    assert all(part in shown.decode() for part in ("step 2.5/4", "0:00:0", " left", "step 4/4  loss"))


def test_the_offline_commands(runs, command):
    runs.train("run", 2, "optimizer.name=muon", stop=9)
    assert command("reshard", "run", "three", "--ranks", 3)[:2] == (
        0,
        "Wrote three for 3 ranks. Train from it with checkpoint.resume_from.\n",
    )
    assert command("reshard", "run", "three", "--ranks", 3)[0] == 2
    assert "Did you mean layout.tensor?" in command("reshard", "run", "other", "--ranks", 3, "layout.tensr=1")[2]

    summary = json.loads(command("inspect", "three", "--json")[1])
    assert (summary["step"], summary["row"], summary["window"]["microbatches"], summary["layout"]) == (
        1,
        9,
        3,
        {"ranks": 3},
    )
    assert summary["parameters"]["model.embed_tokens.weight"]["aliases"] == ["lm_head.weight"]
    assert summary["bytes"]["weights"] == 4 * sum(parameter["values"] for parameter in summary["parameters"].values())
    text = command("inspect", "three")[1]
    assert all(part in text for part in ("after step 1, row 9", "3 microbatches", "ranks 3", "muon: 14 tensors"))

    assert command("diff", "run", "three")[0] == 0
    assert "three is a checkpoint. Set checkpoint.resume_from" in command("train", "recipe.yaml", "output=three")[2]
    runs.train("run", 2, "optimizer.name=muon", stop=1)
    code, out, _ = command("diff", "run", "three")
    assert (code, "position.row: 10 and 9" in out, "window/model.norm.weight: 38 of 38 values" in out) == (
        1,
        True,
        True,
    )
    assert "weights/" not in out

    assert command("export", "three", "exported", "--dtype", "fp16")[0] == 0
    assert json.loads((runs.folder / "exported/config.json").read_text())["dtype"] == "float16"
    assert command("verify", "three")[0] == 0
    flip(runs.folder / "three/shard-00002.safetensors", 30_000)
    (runs.folder / "three/shard-00000.safetensors").unlink()
    code, _, err = command("verify", "three")
    assert (code, "shard-00000.safetensors is missing" in err, "shard-00002.safetensors is damaged" in err) == (
        1,
        True,
        True,
    )
    assert command("verify", "nowhere")[0] == 2


def modules_imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *DUCTILE[1:], *arguments], capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_needs_no_torch_and_resharding_no_model_code(runs):
    runs.train("run", 1, stop=1)
    assert "torch" not in modules_imported_by("--help")
    assert "transformers" not in modules_imported_by("reshard", "run", "two", "--ranks", "2", "layout.tensor=1")
