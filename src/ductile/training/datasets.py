"""From a recipe's `data` keys to its rows."""

import functools
from typing import Any

from ductile.data.rows import Rows, read_rows
from ductile.errors import InputError, some
from ductile.files.durable import local_path
from ductile.models.limits import position_limit
from ductile.models.source import Description
from ductile.training.recipe import Recipe


def check_data_exists(recipe: Recipe) -> None:
    for path in filter(None, (recipe.data.train, recipe.data.eval)):
        if not local_path(path).exists():
            raise InputError(f"the data file {path} does not exist")


def read_data(recipe: Recipe, description: Description, module: Any) -> tuple[Rows, Rows | None, list[str]]:
    tokenizer = functools.cache(description.tokenizer)
    config = module.config.get_text_config()
    table = position_limit(module)
    notices = []

    def read(path: str) -> Rows:
        rows = read_rows(local_path(path), recipe.data.max_length, config.vocab_size, tokenizer)
        if table and table < (longest := max(len(row.input_ids) for row in rows.rows)):
            raise InputError(
                f"{path} has a row of {longest} tokens, and the model has {table} positions. Lower data.max_length"
            )
        if rows.empty_lines:
            notices.append(f"{path}: no text to learn from on line {some(map(str, rows.empty_lines))}; left out.")
        return rows

    return read(recipe.data.train), read(recipe.data.eval) if recipe.data.eval else None, notices
