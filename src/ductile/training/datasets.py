"""From a recipe's `data` keys to its rows."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import xxhash

from ductile.checkpoint.reader import Progress, no_progress
from ductile.data.cache import open_cache
from ductile.data.corpus import Corpus, is_dataset, mix, prepare
from ductile.data.encode import Vocabulary
from ductile.data.locate import DataFile, find_files
from ductile.data.order import Order
from ductile.data.rows import Rows
from ductile.data.source import Settings
from ductile.data.text import read_blocks
from ductile.errors import InputError, some
from ductile.models.chat_export import stop_ids
from ductile.models.limits import position_limit
from ductile.models.open import ADAPTATION
from ductile.models.packing import require_packable
from ductile.models.source import CONFIG, Description
from ductile.training.data_section import Sources, sources_of
from ductile.training.recipe import Recipe

Watch = Callable[[str], AbstractContextManager[Progress]]
"""Given a label, shows the progress of one job."""

MAX_TEMPLATE_BYTES = 1 << 20


def unwatched(label: str) -> AbstractContextManager[Progress]:
    return nullcontext(no_progress)


@dataclass(frozen=True, eq=False)
class Part:
    """A source of a mixture, or all the sources if they have no weights."""

    name: str
    weight: float
    corpus: Corpus

    def notices(self) -> Iterator[str]:
        summary, names = self.corpus.summary, self.corpus.names
        yield from (f"Rows left out: {line}." for line in summary.drop_lines(names))
        yield from (f"Note: {line}." for line in summary.note_lines(names))
        if self.corpus.skipped:
            yield f"Not read, since by name they are not data: {some(self.corpus.skipped)}."


def check_data_exists(recipe: Recipe) -> None:
    for source in (*sources_of(recipe.data.train), *sources_of(recipe.data.eval or ())):
        if not is_dataset(source.plain()):
            find_files(source.path)


def with_chat_template(description: Description, recipe: Recipe) -> Description:
    """The recipe's template becomes one of the model's files, so that checkpoints and exports have it."""
    if not recipe.data.chat_template:
        return description
    file = DataFile(recipe.data.chat_template)
    if file.size() > MAX_TEMPLATE_BYTES:
        raise InputError(f"the chat template {file.name} is over the limit of {MAX_TEMPLATE_BYTES >> 20} MiB")
    with file.open() as stream:
        template = "".join(read_blocks(file.name, stream, None))
    kept = {name: data for name, data in description.files.items() if "chat_template" not in name}
    return replace(description, files=kept | {"chat_template.jinja": template.encode()})


def read_parts(recipe: Recipe, written: Sources, description: Description, module: Any, watch: Watch) -> list[Part]:
    data, sources, table = recipe.data, sources_of(written), position_limit(module)
    if data.pack:
        require_packable(module)
    size = module.config.get_text_config().vocab_size
    settings, parts = Settings(data.max_length, size, data.pack, data.train_prompts, data.long_chats), []
    settings = _for_chats(settings, recipe, description)
    vocabulary = _vocabulary(description)
    with open_cache(data.cache) as cache:
        for group in [sources] if sources[0].weight is None else [(source,) for source in sources]:
            name = ", ".join(source.path for source in group)
            with watch("Tokenising") as progress:
                corpus = prepare([source.plain() for source in group], settings, vocabulary, cache, progress)
            if table and table < (longest := max(corpus.summary.lengths)):
                raise InputError(
                    f"{name} has a row of {longest} tokens, and the model has {table} positions. Lower data.max_length"
                )
            parts.append(Part(name, group[0].weight or 1.0, corpus))
    return parts


def read_data(
    recipe: Recipe, description: Description, module: Any, watch: Watch = unwatched
) -> tuple[Rows, Rows | None, list[str]]:
    notices: list[str] = []

    def read(written: Sources) -> Rows:
        parts = read_parts(recipe, written, description, module, watch)
        notices.extend(notice for part in parts for notice in part.notices())
        return mix([part.corpus for part in parts], [part.weight for part in parts])

    return read(recipe.data.train), read(recipe.data.eval) if recipe.data.eval else None, notices


def order_of(rows: Rows, recipe: Recipe) -> Order:
    batch = recipe.batch
    return Order(len(rows.rows), batch.step_rows, batch.micro_rows, recipe.seed, recipe.data.shuffle, rows.shares)


def _for_chats(settings: Settings, recipe: Recipe, description: Description) -> Settings:
    architectures = json.loads(description.files[CONFIG]).get("architectures") or ()
    classifiers = [name for name in map(str, architectures) if re.search("Classification|Reward|MultipleChoice", name)]
    return replace(
        settings,
        template_variables=recipe.data.template_variables,
        allow_dropped=recipe.data.allow_dropped,
        classifier=classifiers[0] if classifiers else "",
    )


def _vocabulary(description: Description) -> Vocabulary:
    digest = xxhash.xxh3_128(f"{version('transformers')} {version('tokenizers')}".encode())
    for name, data in sorted(description.files.items()):
        if name != ADAPTATION:  # which only a resume has, and which would make it tokenise again
            digest.update(f"{name} {xxhash.xxh3_128_hexdigest(data)}".encode())
    return Vocabulary(functools.cache(description.tokenizer), digest.hexdigest(), stop_ids(description))
