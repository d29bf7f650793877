"""`ductile status`, by which a script tells a stopped run from a finished one."""

from tests.support import tiny


def test_only_a_finished_run_exits_0(runs, command):
    def status():
        return command("status", runs.folder / "run", "--wait")[:2]

    assert command("train", runs.recipe, "--time-limit", "0.001s")[0] == 0
    assert status() == (3, "unfinished: step 0 of 4\n")
    runs.train("run", 2, stop=8)
    assert status() == (3, "unfinished: step 1 of 4, and microbatch 2 of the next\n")
    runs.train("run", 1)
    assert status() == (0, "finished: step 4 of 4\n")
    runs.train("run", 1, "steps=6", stop=0)
    assert status() == (3, "unfinished: step 4 of 4\n")


def test_a_run_that_is_shortened_to_its_present_step_is_finished_until_it_is_extended(runs, command):
    runs.train("run", 1, stop=12)
    assert "is finished" in runs.train("run", 1, "steps=2", accept=True)
    assert command("status", runs.folder / "run")[0] == 0
    runs.train("run", 1, stop=0)
    assert command("status", runs.folder / "run")[0] == 3


def test_a_run_whose_last_evaluation_is_missing_is_unfinished(runs, command):
    runs.train("run", 1, "steps=1", f"data.eval={tiny.write_rows(runs.folder / 'eval.jsonl', tiny.random_rows(2))}")
    assert command("status", runs.folder / "run")[0] == 0
    (runs.folder / "run/metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    assert command("status", runs.folder / "run")[0] == 3


def test_a_folder_that_holds_no_run_is_bad_input(tmp_path, command):
    code, _, error = command("status", tmp_path / "typo")
    assert (code, "is not a run folder" in error) == (2, True)
