"""`ductile.train` and `ductile.open_data`: own objectives, callbacks, and a process that lives on."""

import json
import signal
import subprocess
import sys

import pytest
import torch
import transformers

import ductile
from tests.support import tiny
from tests.support.runs import TIMINGS


@pytest.fixture
def recipe(tmp_path, llama):
    data = {"train": tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(23)), "holdout": 3}
    keys = {"model": llama, "output": tmp_path / "run", "steps": 4, "precision": "fp32", "device": "cpu", "threads": 1}
    return keys | {
        "data": data,
        "batch": {"step_rows": 5},
        "logging": {"eval_every_steps": 2},
        "optimizer": {"lr": 0.01},
    }


def lines_of(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines]


class Anchored(ductile.Objective):
    """Cross-entropy, plus the squared distance from the starting model's log-probabilities."""

    frozen = ductile.Frozen()

    def loss(self, batch, model):
        before, logs = model.frozen.log_probabilities(batch), model.log_probabilities(batch)
        weights = batch.to(model.device).weights
        drift = ((logs - before).square() * weights).sum()
        return ductile.Loss(drift - (logs * weights).sum(), batch.weight, {"drift": drift})


class Diary:
    def __init__(self):
        self.events, self.total = [], 0.0

    def on_start(self, run):
        self.events.append(f"start {run.step}")

    def on_step(self, run, metrics):
        self.total += metrics["loss"]
        metrics["total"], metrics["loss"] = self.total, "not logged"
        self.events.append(f"step {run.step}")
        if run.step == 1 and run.group.rank == run.group.world - 1:
            run.save()

    def on_evaluation(self, run, metrics):
        self.events.append(f"evaluation {run.step}")
        return {"eval_twice": torch.tensor(metrics["eval_loss"], dtype=torch.float64) * 2}

    def on_save(self, run, path):
        assert ductile.Checkpoint(path).verify() == []
        self.events.append(f"save {path.name}")

    def on_end(self, run):
        self.events.append("end")

    def state_dict(self):
        return {"total": self.total, "best": float("inf")}

    def load_state_dict(self, state):
        assert state["best"] == float("inf")
        self.total = state["total"]


def _train(group, recipe, **options):
    diary = Diary()
    return ductile.train(recipe, Anchored(), [diary], **options), diary.events


def test_an_own_objective_and_a_callback_end_on_the_same_bytes_on_any_ranks(ranks, recipe, tmp_path):
    recipe |= {"checkpoint": {"background": False}}
    ((result, events),) = ranks.run(1, _train, recipe)
    assert events == [
        *("start 0", "evaluation 0", "step 1", "save step-00000001-microbatch-0000", "step 2", "evaluation 2"),
        *("step 3", "step 4", "evaluation 4", "save step-00000004-microbatch-0000", "end"),
    ]
    lines = lines_of(tmp_path / "run")
    assert (result.finished, result.step, result.checkpoint) == (True, 4, ductile.History(tmp_path / "run").newest())
    assert result.metrics["total"] == lines[-1]["total"] == sum(line["loss"] for line in lines)
    assert lines[-1]["eval_twice"] == 2 * lines[-1]["eval_loss"] and lines[-1]["eval_drift"] > 0

    moved = recipe | {"output": tmp_path / "moved"}
    first, second = ranks.run(2, _train, moved, stop_after_microbatches=13)
    assert first[1] == second[1] and "save step-00000001-microbatch-0000" in first[1]
    assert (first[0].finished, first[0].step) == (False, 2)
    assert {tuple(events[:2]) for _, events in ranks.run(3, _train, moved)} == {("start 2", "step 3")}
    assert ductile.diff(tmp_path / "run", tmp_path / "moved") == []
    assert lines_of(tmp_path / "moved") == lines

    assert ductile.train(recipe, Anchored()).metrics["eval_loss"] == lines[-1]["eval_loss"]
    with pytest.raises(ductile.InputError, match="the objective was Anchored and is now built in"):
        ductile.train(recipe | {"steps": 5})


class Scored(ductile.Objective):
    scores, frozen = True, ductile.Frozen()

    def loss(self, batch, model):
        before, now = model.frozen.scores(batch), model.scores(batch)
        metrics = {"before": before.abs().sum(), "now": now.detach().abs().sum()}
        return ductile.Loss((now - 1).square().sum(), len(now), metrics)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_starting_model_keeps_the_score_head_that_it_started_with(recipe, lora):
    ductile.train(recipe | {"lora": lora}, Scored(), stop_after_microbatches=7)
    metrics = ductile.train(recipe | {"lora": lora}, Scored()).metrics
    assert metrics["before"] == 0 and metrics["now"] > 0


class Rising:
    def on_evaluation(self, run, metrics):
        return dict.fromkeys(("eval_f1", "eval_reward", "eval_margin_loss"), run.step)


def test_the_best_step_is_never_ranked_in_a_guessed_direction(recipe, tmp_path):
    def best(metric):
        keys = {"output": tmp_path / metric, "best": {"metric": metric}, "checkpoint": {"keep_best": True}}
        return ductile.train(recipe | keys, callbacks=[Rising()]).best.name

    assert best("eval_reward") == "step-00000004-microbatch-0000"
    assert best("eval_margin_loss") == "step-00000002-microbatch-0000"
    with pytest.raises(ductile.InputError, match=r"Set best\.goal"):
        best("eval_f1")


def test_a_branch_names_no_best_checkpoint_that_it_does_not_have(recipe, tmp_path):
    recipe |= {"best": {"metric": "eval_margin_loss"}, "checkpoint": {"keep_best": True}}
    trunk = ductile.train(recipe, callbacks=[Rising()], stop_after_microbatches=12)
    keys = [f"output={tmp_path / 'branch'}", f"checkpoint.resume_from={tmp_path / 'run'}"]
    assert trunk.best.is_dir() and ductile.train(recipe, callbacks=[Rising()], overrides=keys).best is None
    with pytest.raises(ductile.InputError, match=r"branched off, look in .*run"):
        ductile.best_checkpoint(tmp_path / "branch")


class Stopper:
    def on_step(self, run, metrics):
        if run.step == 3 and run.group.rank == 1:
            run.stop()


class Broken:
    def on_step(self, run, metrics):
        if run.group.rank == 1:
            raise KeyError("oops")


def _outcome(group, recipe, callback):
    try:
        return ductile.train(recipe, callbacks=[callback]).step
    except Exception as error:
        return repr(error)


def test_one_rank_can_stop_all_and_its_error_reaches_all(ranks, recipe):
    assert ranks.run(2, _outcome, recipe, Broken()) == [
        repr(ductile.RankError("on rank 1: KeyError: 'oops'")),
        "KeyError('oops')",
    ]
    assert ranks.run(2, _outcome, recipe, Stopper()) == [3, 3]
    assert ranks.run(2, _outcome, recipe, Stopper()) == [4, 4]


def test_the_callers_process_is_left_as_it_was_even_by_ctrl_c(recipe):
    class Interrupt:
        def on_step(self, run, metrics):
            signal.raise_signal(signal.SIGINT)

    def settings():
        torch_settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        return (
            *torch_settings,
            torch.get_rng_state().tolist(),
            signal.getsignal(signal.SIGINT),
            transformers.logging.get_verbosity(),
        )

    before = settings()
    with torch.no_grad():
        result = ductile.train(recipe, callbacks=[Interrupt()], overrides=["threads=3"])
    assert (result.finished, result.step, result.signal) == (False, 1, signal.SIGINT)
    assert settings() == before


def _class(name, **members):
    return type(name, (ductile.Objective,) if "loss" in members else (), members)()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"callbacks": [Diary]}, "Diary is a class"),
        ({"callbacks": [_class("Old", on_step_end=print)]}, "Old.on_step_end would never be called"),
        ({"callbacks": [print]}, "has none of the methods"),
        ({"callbacks": [_class("Half", on_end=print, state_dict=dict)]}, "needs both"),
        (
            {"callbacks": [_class("Ints", on_end=print, state_dict=lambda _: {1: 2}, load_state_dict=print)]},
            "not a string",
        ),
        ({"callbacks": [_class("Talker", on_step=lambda *_: {"samples": ["hi"]})]}, "a metric named samples"),
        ({"objective": Anchored}, "an object of a subclass"),
        ({"objective": Anchored(), "overrides": ["objective=dpo"]}, "another objective was passed"),
        (
            {"objective": _class("Bare", loss=lambda _, batch, model: model.cross_entropy(batch)[0])},
            "return a ductile.Loss",
        ),
        ({"objective": _class("Lone", loss=lambda _, batch, model: model.frozen)}, "has no frozen model"),
        ({"objective": _class("Headless", loss=lambda _, batch, model: model.scores(batch))}, "has no score head"),
        ({"overrides": ["optimizer.lrr=1"]}, "Did you mean optimizer.lr"),
    ],
)
def test_mistakes_raise_one_message(recipe, arguments, words):
    with pytest.raises(ductile.InputError, match=words):
        ductile.train(recipe | {"steps": 1}, **arguments)


def test_an_own_loop_on_the_recipes_rows_has_the_recipes_bytes(alone, recipe, llama):
    recipe |= {"batch": {"step_rows": 8, "micro_rows": 3}}
    trained = ductile.Checkpoint(ductile.train(recipe).checkpoint)
    data, opened = ductile.open_data(recipe), ductile.open_model(str(llama))
    assert (len(data.train.rows), len(data.evaluation[""].rows)) == (20, 3)
    model = ductile.shard(opened.module, alone, weights=opened.weights)
    optimizer, window = ductile.Optimizer(model, ductile.AdamW(0.01, weight_decay=0.0), clip=1.0), ductile.Window(model)
    for step in range(1, data.steps + 1):
        for number, positions in enumerate(data.window(step)):
            ductile.seed_microbatch(0, step, number)
            batch = data.microbatch(positions)
            window.backward(
                ductile.LanguageModel(model).cross_entropy(batch)[0], count=batch.count, weight=batch.weight
            )
        optimizer.step(window.finish())
    assert all(torch.equal(model.full_tensor(name), trained.tensor(f"weights/{name}")) for name in model.pieces)


@pytest.mark.slow
def test_a_script_under_torchrun_joins_its_ranks_for_one_run_after_another(recipe, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import json, ductile\nrecipe = json.loads({json.dumps(recipe, default=str)!r})\n"
        "assert not ductile.train(recipe, stop_after_microbatches=7).finished\nassert ductile.train(recipe).finished\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", script]
    assert "on 2 CPU ranks" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert ductile.diff(tmp_path / "run", ductile.train(recipe | {"output": tmp_path / "alone"}).checkpoint) == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_fresh_process_fills_and_frees_memory_after_a_run_as_it_did_before(recipe):
    script = f"""
import json, os, torch, ductile
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
ductile.train(json.loads({json.dumps(recipe, default=str)!r}))
assert torch.utils.deterministic.fill_uninitialized_memory
before = resident()
torch.ones(1 << 26)
assert resident() - before < 1 << 26
"""
    subprocess.run([sys.executable, "-c", script], check=True)
