"""What an objective cannot do is refused before any step, and a changed frozen model at a resume."""

import shutil

import pytest

import ductile
from tests.data.support import save_chat_model, tokenizer
from tests.objectives.jobs import CASES, Job
from tests.support import tiny


@pytest.mark.parametrize(
    ("name", "override", "words"),
    [
        ("reward", "objective.beta=0.2", "`beta` is not read by `name: reward`. It needs `name: dpo`"),
        ("dpo", "objective.loss=huber", "the `loss` of dpo is sigmoid or ipo or simpo"),
        ("dpo", "objective.gamma=1", "`gamma` needs `loss: simpo`"),
        ("simpo", "objective.reference=other", "uses no `reference`"),
        ("distill", "objective.teacher=null", "needs a `teacher`"),
        ("classify", "objective.labels=[yes, no]", "in quotes"),
        ("classify", "objective.class_weights={cats: 2}", "has 'cats', and the classes are .* Did you mean cat"),
        ("classify", "logging.samples=[hello]", "needs a model that predicts tokens"),
        ("dpo", "data.pack=true", "data.pack is for next-token prediction"),
        ("classify", "objective=dpo", "labelled rows, for objective.name: classify or regress"),
        ("classify", "objective=regress", "Names of classes are for objective.name: classify"),
        ("regress", "objective=classify", "Numbers are for objective.name: regress"),
        ("dpo", "objective=classify", "preference pairs, for objective.name: dpo or reward"),
        ("dpo", "objective=causal", "objective.name.* dpo or reward"),
        ("distill", "objective=reward", "for objective.name: causal or distill"),
        ("distill", "objective=regress", "for objective.name: causal or distill"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(tmp_path, student, teacher, name, override, words):
    with pytest.raises(ductile.InputError, match=words):
        ductile.train(Job(None, tmp_path, student, CASES[name], teacher).recipe, overrides=[override])
    assert not (tmp_path / "run").exists()


def test_a_family_that_transformers_cannot_load_with_a_head_is_refused(tmp_path):
    job = Job(None, tmp_path, tiny.save_mixture(tmp_path / "model", "granitemoe"), CASES["reward"])
    with pytest.raises(ductile.InputError, match="no sequence classification class for granitemoe"):
        ductile.train(job.recipe)


def test_a_teacher_with_other_tokens_is_refused(tmp_path, student):
    chatty, other = save_chat_model(tmp_path / "chatty"), save_chat_model(tmp_path / "other")
    text = (other / "tokenizer.json").read_text()
    ids = tokenizer().convert_tokens_to_ids(["a", "b"])
    (other / "tokenizer.json").write_text(
        text.replace(f'"a": {ids[0]}', f'"a": {ids[1]}').replace(f'"b": {ids[1]}', f'"b": {ids[0]}')
    )
    for model, words in ((student, "their vocabularies have 101 and 265"), (other, "the token '[ab]' has another id")):
        with pytest.raises(ductile.InputError, match=f"must share a tokenizer, but {words}"):
            ductile.train(Job(None, tmp_path, model, CASES["distill"], chatty).recipe)


def test_a_frozen_model_may_move_but_not_change(tmp_path, student, teacher):
    recipe = Job(None, tmp_path, student, CASES["distill"], teacher).recipe
    ductile.train(recipe, stop_after_microbatches=2)
    moved = [f"objective.teacher={shutil.copytree(teacher, tmp_path / 'moved')}"]
    ductile.train(recipe, overrides=moved, stop_after_microbatches=2)
    changed = tiny.load_model(teacher)
    changed.model.norm.weight.data[3] += 0.01
    changed.save_pretrained(tmp_path / "moved")
    with pytest.raises(ductile.InputError, match="are not those of the run's frozen model"):
        ductile.train(recipe, overrides=moved)
    assert ductile.train(recipe, overrides=moved, accept_changes=True).finished
    with pytest.raises(
        ductile.InputError, match=r"trained with objective\.name: distill, and cannot go on with causal"
    ):
        ductile.train(recipe, overrides=["objective=causal"], accept_changes=True)


@pytest.mark.parametrize("named_first", [False, True])
def test_a_lora_run_cannot_swap_its_base_and_another_reference_unnoticed(tmp_path, student, teacher, named_first):
    recipe = Job(None, tmp_path, student, CASES["dpo"]).recipe
    base, named = ["lora={rank: 2}"], ["lora={rank: 2}", f"objective.reference={teacher}"]
    first, then = (named, base) if named_first else (base, named)
    ductile.train(recipe, overrides=first, stop_after_microbatches=1)
    with pytest.raises(ductile.InputError, match=r"cannot resume as it was: .* frozen model"):
        ductile.train(recipe, overrides=then)
    ductile.train(recipe, overrides=then, accept_changes=True, stop_after_microbatches=1)
    assert ductile.train(recipe, overrides=then).finished
