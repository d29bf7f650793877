"""What the check trains: the start of the user's recipe, or random models and data of sizes that suit the device."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ductile.files.durable import writing
from ductile.launch.elastic import fit_layout
from ductile.recipe.keys import Checkpoints, Layout, Recipe
from ductile.recipe.ownership import grid_of
from ductile.recipe.parser import validate, with_overrides
from ductile.recipe.watch_keys import Logging

_MICROBATCHES_A_RANK = 4
_MOST_OWNERS = 8


@dataclass(frozen=True)
class CheckSizes:
    """The shapes of the built-in models and data."""

    vocabulary: int
    hidden: int
    heads: int
    key_value_heads: int
    head_dim: int
    feed_forward: int
    dense_layers: int
    mixture_layers: int
    experts: int
    expert_width: int
    experts_per_token: int
    row_length: int


# A GPU gets the layers of a real model of a billion parameters, but few of them, so that checkpoints are quick.
GPU_SIZES = CheckSizes(32768, 2048, 16, 8, 128, 8192, 4, 2, 32, 768, 4, 4096)
# Sizes with few divisors shard unevenly, and so are the likeliest to show a bug.
CPU_SIZES = CheckSizes(101, 38, 4, 2, 10, 22, 2, 2, 9, 22, 2, 23)


def settings_of(overrides: Sequence[str], fields: dict[str, Any] | None = None) -> Recipe:
    """A recipe of `fields` and `overrides`. Without `fields` it cannot train, but validates and holds the overrides."""
    blank = {"model": "-", "output": "-", "steps": 1, "init": "random", "data": {"train": "-"}}
    return validate(Recipe, with_overrides(blank | (fields or {}), overrides), "the settings")


def built_in(folder: Path, device: torch.device, ranks: int, overrides: Sequence[str]) -> dict[str, Recipe]:
    """The built-in recipes, by name. `write_inputs` makes their files."""
    sizes, layout = sizes_for(device), settings_of(overrides).layout
    grid = grid_of(layout, ranks)
    if "expert" not in layout.model_fields_set:
        layout = fit_layout(layout.model_copy(update={"expert": _MOST_OWNERS}), ranks).layout

    def recipe(name: str, layout: Layout, pack: bool, **more: Any) -> Recipe:
        data = {"train": str(folder / f"{name}.jsonl"), "cache": str(folder / "cache")}
        data_shape = {"max_length": sizes.row_length, "pack": pack}
        batch = {"micro_rows": 2, "step_rows": 2 * _MICROBATCHES_A_RANK * grid.data_ranks}
        fields = {
            "model": str(folder / name),
            "data": data | data_shape,
            "batch": batch,
        }
        return settings_of(overrides, fields | more).model_copy(update={"layout": layout})

    return {
        "dense": recipe(
            "dense", Layout(replicas=layout.replicas, tensor=grid.tensor, context=grid.context), pack=False
        ),
        "mixture": recipe("mixture", layout, pack=True, moe={"balance_loss": 0.01}),
    }


def sizes_for(device: torch.device) -> CheckSizes:
    return CPU_SIZES if device.type == "cpu" else GPU_SIZES


def write_inputs(folder: Path, name: str, recipe: Recipe, sizes: CheckSizes) -> None:
    """Write a built-in recipe's model config and one step's rows. A packed row has two documents."""
    random, length = np.random.default_rng(0), int(recipe.data.max_length)
    with writing(folder):
        _config(name, sizes, length).save_pretrained(folder / name)
        with (folder / f"{name}.jsonl").open("w") as file:
            for _ in range(recipe.batch.step_rows):
                tokens = random.integers(sizes.vocabulary, size=length)
                cuts = [random.integers(2, length // 2)] if recipe.data.pack and length > 5 else []
                file.writelines(json.dumps({"input_ids": part.tolist()}) + "\n" for part in np.split(tokens, cuts))


def _config(name: str, sizes: CheckSizes, length: int) -> Any:
    shared: dict[str, Any] = {
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.feed_forward,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.key_value_heads,
        "head_dim": sizes.head_dim,
        "max_position_embeddings": length,
        "tie_word_embeddings": True,
    }
    if name == "dense":
        return transformers.AutoConfig.for_model("qwen3", num_hidden_layers=sizes.dense_layers, **shared)
    experts = {"num_experts": sizes.experts, "moe_intermediate_size": sizes.expert_width}
    return transformers.AutoConfig.for_model(
        "qwen3_moe",
        num_hidden_layers=sizes.mixture_layers,
        num_experts_per_tok=sizes.experts_per_token,
        **experts,
        **shared,
    )


def confined(recipe: Recipe, output: Path) -> Recipe:
    """A copy of the recipe that resumes from nothing, has no `data.eval` or tracker, and writes only to `output`."""
    return recipe.model_copy(
        update={
            "output": str(output),
            "data": recipe.data.model_copy(update={"eval": None}),
            "checkpoint": Checkpoints(every_minutes=None, keep=1, background=recipe.checkpoint.background),
            "logging": Logging(eval_at_start=False, eval_every_epoch=False),
            "early_stopping": None,
        }
    )
