import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ductile import InputError
from ductile.recipe.keys import Recipe
from ductile.recipe.parser import _keys, read_recipe

LEAST = "model: m\noutput: o\nsteps: 2\ndata: {train: t}\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "recipe.yaml"

    def read(text, *overrides):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_recipe(path, overrides)

    return read


def test_overrides_are_yaml_by_dotted_path(read):
    recipe = read(
        LEAST + "optimizer:\n", "optimizer.lr=3e-4", "optimizer.betas=[0.8, 0.9]", "optimizer.clip=null", "epochs=3"
    )
    assert (recipe.optimizer.lr, recipe.optimizer.betas, recipe.optimizer.clip) == (3e-4, (0.8, 0.9), None)
    assert (recipe.steps, recipe.epochs, recipe.data.train) == (None, 3, "t")


@pytest.mark.parametrize(
    ("overrides", "prunes"),
    [
        ([], False),
        (["checkpoint.every_steps=1"], False),
        (["checkpoint.keep=1"], True),
        (["checkpoint={keep: 1}"], True),
        (["checkpoint={keep: 1, prune_earlier: false}"], False),
        (["checkpoint.prune_earlier=false", "checkpoint.keep=1"], False),
    ],
)
def test_only_a_keep_on_the_command_line_prunes_earlier_checkpoints(read, overrides, prunes):
    assert read(LEAST + "checkpoint: {keep: 3}", *overrides).checkpoint.prune_earlier is prunes


@pytest.mark.parametrize("word", ["false", "no", "off", "none"])
def test_recompute_and_offload_are_turned_off_by_the_same_words(read, word):
    recipe = read(LEAST, f"recompute={word}", f"offload={word}")
    assert (recipe.recompute, recipe.offload) == (False, "none")
    with pytest.raises(InputError, match="offload is True: should be 'auto', 'none', 'optimizer' or 'all'"):
        read(LEAST, "offload=yes")


def test_numbers_are_decimal_and_text_stays_as_it_was_typed(read):
    recipe = read(
        LEAST, "steps=010", "output=1.10", "seed=1_000", "model=2026-01-02", "layout.owners={1: [0, 2], 2: local}"
    )
    assert (recipe.steps, recipe.output, recipe.seed, recipe.model) == (10, "1.10", 1000, "2026-01-02")
    assert recipe.layout.owners == {1: (0, 2), 2: "local"}


@pytest.mark.parametrize("saved", [LEAST.encode("utf-8-sig"), LEAST.encode("utf-16"), LEAST.replace("\n", "\r\n")])
def test_the_way_a_recipe_was_saved_does_not_matter(read, saved):
    assert read(saved) == read(LEAST)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 8}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST + "optimiser: {}", "unknown key optimiser. Did you mean optimizer?"),
        (
            LEAST + "optimizer: {warmup_step: 1}",
            "unknown key optimizer.warmup_step. Did you mean optimizer.warmup_steps?",
        ),
        (LEAST + "lr: 0.1", "unknown key lr. Did you mean optimizer.lr?"),
        (LEAST + "optimizer: {learning_rate: 1}", "Did you mean optimizer.lr?"),
        (LEAST + "batch: {zzz: 1}", "The keys here are step_rows, micro_rows."),
        (LEAST.replace("model", "Model"), "unknown key Model. Did you mean model?"),
        (LEAST.replace("data: {train: t}", ""), "the key data.train is required"),
        (LEAST.replace("steps: 2", ""), "set either `steps` or `epochs`"),
        (LEAST.replace("2", "yes"), "steps is True: should be a number"),
        (LEAST + "precision: half", "precision is 'half': should be 'auto', 'fp32', 'bf16' or 'fp16'"),
        (LEAST + "optimizer: {lr: .nan}", "optimizer.lr is '.nan'"),
        (LEAST + "optimizer: {muon: {gram: true}}", "need `name: muon`"),
        (LEAST + "optimizer: adamw", "optimizer must hold keys and values"),
        (LEAST + "steps: 3", "line 5: not valid YAML: the key steps is repeated"),
        (LEAST + "seed: !!python/name:os.getcwd", "not valid YAML"),
        ("- a", "is not a recipe"),
        ("a: " + "[" * 5000, "nested too deeply"),
        (BOMB, "aliases expand too far"),
        ("a: &a [*a]", "aliases expand too far"),
        ("#" * 300_000, "over the limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_recipe_gets_one_line_that_names_the_cause(read, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        read(text)
    assert "\n" not in str(caught.value)


values = st.text("[]{}:,&*!-.'0e1 anul", max_size=8) | st.sampled_from(["2020-13-45", "!!int x", "!!bool x", "{1: 2}"])


@given(st.sampled_from([*_keys(Recipe), "", "a.b", "steps.x"]), values)
def test_any_override_is_taken_or_refused(read, key, value):
    with contextlib.suppress(InputError):
        assert read(LEAST, f"{key}={value}").output
