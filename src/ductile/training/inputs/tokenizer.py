"""Giving a model the recipe's chat template and tokens, so that its checkpoints and exports have them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ductile.data.chat.template import SHIPPED, written_by
from ductile.data.readers.locate import DataFile
from ductile.data.readers.text import read_blocks
from ductile.errors import InputError, some
from ductile.models.description import Description
from ductile.models.source.overrides import with_config
from ductile.models.tokens.vocabulary import SPECIAL_LOOKING, NewTokens, is_one_token, with_tokens
from ductile.recipe.keys import Recipe
from ductile.recipe.token_keys import line_to_add

MAX_TEMPLATE_BYTES = 1 << 20
_TEMPLATE = "chat_template.jinja"


def with_tokenizer(description: Description, recipe: Recipe, *, check: bool = True) -> Description:
    """Apply `config`, `data.chat_template` and `tokens`. `check` refuses a new template with unknown tokens."""
    description = with_config(description, recipe.config)
    changed = with_recipe_tokens(_with_chat_template(description, recipe), recipe)
    if check and changed.files.get(_TEMPLATE) != description.files.get(_TEMPLATE):
        _require_template_tokens(changed, description, recipe)
    return changed


def with_recipe_tokens(description: Description, recipe: Recipe) -> Description:
    return with_tokens(description, recipe.tokens.add, recipe.tokens.eos, recipe.tokens.pad)


def template_text(description: Description) -> str:
    """Return what the model's chat templates write of their own, or "" if it has none."""
    with suppress(InputError):
        return written_by(description.tokenizer())
    return ""


def describe_tokens(description: Description) -> Iterator[str]:
    if (new := NewTokens.of(description)) and new.ids:
        rows, names = description.config().get_text_config().vocab_size, description.tokenizer().convert_ids_to_tokens
        where = f"grows from {new.stored_rows:,} to {rows:,} rows" if rows > new.stored_rows else "has spare rows"
        yield f"New tokens: {some((f'{names(id_)} ({id_})' for id_ in new.ids), 10)}. The embedding {where}."


def _with_chat_template(description: Description, recipe: Recipe) -> Description:
    if not (name := recipe.data.chat_template):
        return description
    file = DataFile(name if os.path.isfile(name) else str(SHIPPED.get(name.lower(), name)))
    if file.size() > MAX_TEMPLATE_BYTES:
        raise InputError(f"the chat template {file.name} is over the limit of {MAX_TEMPLATE_BYTES >> 20} MiB")
    with file.open() as stream:
        template = "".join(read_blocks(file.name, stream, None))
    kept = {name: data for name, data in description.files.items() if "chat_template" not in name}
    return replace(description, files=kept | {_TEMPLATE: template.encode()})


def _require_template_tokens(description: Description, before: Description, recipe: Recipe) -> None:
    """What the model's own template writes as plain text is exempt, since the model was trained on it that way."""
    try:
        tokenizer = description.tokenizer()
    except InputError:  # The data says so, if it needs one.
        return
    written = dict.fromkeys(SPECIAL_LOOKING.findall(written_by(tokenizer)))
    missing = [text for text in written if text not in recipe.tokens.as_text and not is_one_token(tokenizer, text)]
    known = template_text(before) if missing else ""
    if missing := [text for text in missing if text not in known]:
        raise InputError(
            f"the chat template {recipe.data.chat_template} writes {some(missing)}, which the tokenizer of "
            f"{recipe.model} would split into pieces. Add this line to the recipe: "
            f"{line_to_add([*recipe.tokens.add, *missing])}. If plain text is meant, list it in tokens.as_text"
        )
