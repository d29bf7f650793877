"""From a recipe's `data` keys to its rows."""

import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import xxhash

from ductile.checkpoint.reader import Progress, no_progress
from ductile.data.cache import Cache, default_folder, open_cache
from ductile.data.corpus import LONG_ROW_CHOICES, Corpus, hold_out, is_dataset, mix, packed, prepare
from ductile.data.encode import Vocabulary
from ductile.data.order import Order
from ductile.data.readers.arrow import files_of_dataset
from ductile.data.readers.locate import DataFile
from ductile.data.readers.selection import Selection, refuse_foreign_files, select_files
from ductile.data.readers.text import read_blocks
from ductile.data.rows import Rows
from ductile.data.source import LEAST_AUTO_LENGTH, Labels, RowKind, Settings
from ductile.errors import InputError, some
from ductile.models.description import CONFIG, Description
from ductile.models.export.chats import stop_ids
from ductile.models.limits import context_length, position_limit
from ductile.models.open import ADAPTATION
from ductile.models.probe import require_packable
from ductile.models.score_head import ScoreHead
from ductile.recipe.data_keys import SourceKeys, sources_of
from ductile.recipe.keys import Recipe
from ductile.recipe.values import exactly
from ductile.run.folder import RECIPE
from ductile.run.journal import EVENTS
from ductile.run.metrics import METRICS
from ductile.run.resume import About

Watch = Callable[[str], AbstractContextManager[Progress]]
"""Given a label, shows the progress of one job."""

MAX_TEMPLATE_BYTES = 1 << 20
MOST_LOST_SHARE = 0.1


def unwatched(label: str) -> AbstractContextManager[Progress]:
    return nullcontext(no_progress)


@dataclass(frozen=True, eq=False)
class MixturePart:
    """A source of a mixture, or all the sources if they have no weights."""

    name: str
    weight: float
    corpus: Corpus
    max_length: int
    label: str = ""  # the name that its evaluation metrics are reported under

    @property
    def lost_share(self) -> float:
        """Of the targets, with rows that were too long."""
        summary = self.corpus.summary
        return summary.lost_targets / max(summary.targets + summary.lost_targets, 1)

    @property
    def longest(self) -> int:
        """The length of the longest sequence that a model runs."""
        summary = self.corpus.summary
        return summary.longest if self.corpus.rows[0].paired else max(summary.lengths)

    def loss_lines(self) -> Iterator[str]:
        summary = self.corpus.summary
        if cut := summary.truncated.count:
            yield f"{cut:,} truncated to {self.max_length:,} tokens ({summary.truncated.where(self.corpus.names)})"
        if summary.lost_targets:
            yield f"{summary.lost_targets:,} targets are lost, {self.lost_share:.1%} of those in {self.name}"

    def notices(self) -> Iterator[str]:
        summary, names = self.corpus.summary, self.corpus.names
        yield from (f"Rows left out: {line}." for line in summary.drop_lines(names))
        yield from (f"Long rows: {line}." for line in self.loss_lines())
        yield from (f"Note: {line}." for line in summary.note_lines(names))
        if self.corpus.skipped:
            yield f"Not read, since by name they are not data: {some(self.corpus.skipped)}."


@dataclass(frozen=True, eq=False)
class RecipeData:
    recipe: Recipe  # with data.max_length settled
    auto_length: bool
    train: list[MixturePart]
    evaluation: list[MixturePart]
    remarks: list[str]  # on the data as a whole

    def notices(self) -> list[str]:
        return [*self.remarks, *(notice for part in (*self.train, *self.evaluation) for notice in part.notices())]

    def evaluation_rows(self) -> dict[str, Rows]:
        """Return the evaluation rows by the name of their source, which is "" for those that have none."""
        labels = dict.fromkeys(part.label for part in self.evaluation)
        named = {label: rows_of([part for part in self.evaluation if part.label == label]) for label in labels}
        return {label: replace(rows, shares=()) for label, rows in named.items()}

    @property
    def longest(self) -> int:
        """The length of the longest row, or of a pair's longer sequence."""
        return max(part.longest for part in (*self.train, *self.evaluation))


def rows_of(parts: Sequence[MixturePart]) -> Rows:
    return mix([part.corpus for part in parts], [part.weight for part in parts])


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


def read_data(
    recipe: Recipe,
    description: Description,
    module: Any,
    watch: Watch = unwatched,
    saved: About | None = None,
    own: bool = True,
    kind: RowKind = "text",
) -> RecipeData:
    """What is `auto` stays as the checkpoint has it, unless that is another run's, of other data."""
    whole = {"pack": recipe.data.pack, "train_prompts": recipe.data.train_prompts}
    for key, given in (whole | {"long_chats: split": recipe.data.long_chats == "split"}).items():
        if given and kind != "text":
            raise InputError(f"data.{key} is for next-token prediction. A pair or a labelled text is always one row")
    if recipe.data.pack:
        require_packable(module)
    with open_cache(recipe.data.cache) as cache:
        reader = _Reader(recipe, description, module, cache, watch, kind)
        if saved and not own:
            with suppress(InputError):
                if rows_of((kept := reader.read(saved)).train).fingerprint == saved.data:
                    return kept
        return reader.read(saved if own else None)


class _Reader:
    def __init__(
        self, recipe: Recipe, description: Description, module: Any, cache: Cache, watch: Watch, kind: RowKind
    ) -> None:
        self._recipe, self._cache, self._watch, self._kind = recipe, cache, watch, kind
        self._files, self._vocabulary = select_data(recipe), _vocabulary(description)
        self._table, self._context = position_limit(module), context_length(module)
        self._most = self._context or sys.maxsize
        self._least = min(LEAST_AUTO_LENGTH, self._most)
        data, size = recipe.data, module.config.get_text_config().vocab_size
        settings = Settings(self._least, size, data.pack, data.train_prompts, bad_rows=data.bad_rows)
        self._settings = _for_chats(settings, recipe, description)
        if head := ScoreHead.of(description):
            labels = Labels(head.labels, head.problem_type == "multi_label_classification")
            self._settings = replace(self._settings, labels=labels, classifier="")

    def read(self, saved: About | None) -> RecipeData:
        data, before = self._recipe.data, saved.recipe.data if saved else None
        length = before.max_length if before and data.max_length == "auto" else data.max_length
        policy = before.long_chats if before and data.long_chats == "auto" else data.long_chats
        auto = saved.auto_length and length == saved.recipe.data.max_length if saved else length == "auto"
        settings = replace(self._settings, long_chats="drop" if policy == "auto" else policy)

        sources = sources_of(data.train)
        groups = [sources] if sources[0].weight is None else [(source,) for source in sources]
        # With `auto`, the pass that finds the length also gives the rows, unless it has split a text elsewhere.
        stretched = replace(settings, pack=False, stretch_to=self._most)
        firsts = [self._prepare(group, stretched) if auto else None for group in groups]
        if length == "auto":
            length = max(self._length_for(first, self._least) for first in firsts if first)
        train = []
        for group, corpus in zip(groups, firsts, strict=True):
            if not (corpus and self._serves(corpus, length)):
                corpus = self._prepare(group, replace(settings, max_length=length))
            elif data.pack:
                corpus = packed(corpus, length, self._cache)
            train.append(self._part(group, corpus, length))

        evaluation = []
        held_out = sources_of(data.eval) if data.eval else ()
        for name in dict.fromkeys(source.name for source in held_out):
            # Evaluation may have longer rows, since training must not depend on it.
            group, longer = [source for source in held_out if source.name == name], length
            corpus = self._prepare(
                group, replace(stretched if auto else settings, max_length=length), for_evaluation=True
            )
            if auto:
                longer = self._length_for(corpus, length)
                corpus = packed(corpus, longer, self._cache) if data.pack else corpus
            evaluation.append(self._part(group, corpus, longer))

        parts = [*train, *evaluation]
        if data.holdout:
            train, held = _held_out(train, data.holdout, "holdout" if data.eval else "")
            evaluation += held
        # A run that has begun goes on with the data that it had.
        unasked = data.long_chats == "auto" and settings.long_chats == "drop"
        if unasked and not (saved and rows_of(train).fingerprint == saved.data):
            for part in parts:
                self._refuse_great_loss(part)
        settled = data.model_copy(update={"max_length": length, "long_chats": policy})
        remarks = [*self._files.notices, *self._past_the_context(parts)]
        if auto and not saved and length > self._least:
            remarks.append(f"data.max_length is {length:,}, for the longest row that cannot be split.")
        return RecipeData(self._recipe.model_copy(update={"data": settled}), auto, train, evaluation, remarks)

    def _prepare(self, group: Sequence[SourceKeys], settings: Settings, for_evaluation: bool = False) -> Corpus:
        files = self._files.evaluation if for_evaluation else self._files.train
        with self._watch("Tokenising") as progress:
            plain = [one.plain(self._kind) for one in group]
            plain = [replace(one, for_evaluation=for_evaluation and is_dataset(one)) for one in plain]
            return prepare(plain, settings, self._vocabulary, self._cache, progress, files.__getitem__)

    def _length_for(self, corpus: Corpus, least: int) -> int:
        return max(least, corpus.summary.longest, min(corpus.summary.longest_unsplit, self._most))

    def _serves(self, stretched: Corpus, length: int) -> bool:
        """Whether these are also the rows that `length` would give."""
        fits = self._length_for(stretched, self._least) <= length <= self._most
        return fits and (length == self._least or not stretched.summary.splits)

    def _part(self, group: Sequence[SourceKeys], corpus: Corpus, length: int) -> MixturePart:
        name = ", ".join(source.path for source in group)
        part = MixturePart(name, group[0].weight or 1.0, corpus, length, group[0].name or "")
        if (table := self._table) and table < (longest := part.longest):
            raise InputError(
                f"{name} has a row of {longest} tokens, and the model has {table} positions. Lower data.max_length"
            )
        return part

    def _refuse_great_loss(self, part: MixturePart) -> None:
        if part.lost_share > MOST_LOST_SHARE:
            limit = f"{part.max_length:,}" + (", the model's context," if part.max_length == self._context else "")
            raise InputError(
                f"rows longer than data.max_length of {limit} would cost {part.lost_share:.1%} of the targets in "
                f"{part.name}. The longest has {part.corpus.summary.longest_unsplit:,} tokens. {LONG_ROW_CHOICES}"
            )

    def _past_the_context(self, parts: Sequence[MixturePart]) -> Iterator[str]:
        for part in parts:
            if (longest := part.corpus.summary.longest) > self._most:
                yield (
                    f"{part.name} has rows of up to {longest:,} tokens, longer than the model's context of "
                    f"{self._most:,}. The model was not made for the later positions."
                )


def _held_out(train: Sequence[MixturePart], holdout: float, label: str) -> tuple[list[MixturePart], list[MixturePart]]:
    """Return the parts without their held-out rows, and those rows. Each part gives in proportion to its size."""
    ends = [0, *itertools.accumulate(len(part.corpus.rows) for part in train)]
    total = math.ceil(exactly(holdout) * ends[-1]) if holdout < 1 else int(holdout)
    rest, held = [], []
    for part, (start, end) in zip(train, itertools.pairwise(ends), strict=True):
        if (count := total * end // ends[-1] - total * start // ends[-1]) >= end - start:
            raise InputError(f"data.holdout takes {count:,} rows of {part.name}, which has {end - start:,}")
        left, taken = hold_out(part.corpus, count) if count else (part.corpus, None)
        rest.append(replace(part, corpus=left))
        if taken:
            held.append(MixturePart(f"held out of {part.name}", 1.0, taken, part.max_length, part.label or label))
    return rest, held


def select_data(recipe: Recipe) -> Selection:
    """Find the recipe's data files, and refuse a path that has none."""
    data, output = recipe.data, recipe.output.rstrip("/")
    train, evaluation = (
        [source.path for source in sources_of(written or ()) if not is_dataset(source.plain())]
        for written in (data.train, data.eval)
    )
    others = [
        output,
        *(f"{output}/{name}" for name in (METRICS, EVENTS, "checkpoints")),  # in case it is the data's own folder
        data.cache or default_folder(),
        data.chat_template,
        recipe.model,
        recipe.lora.adapter if recipe.lora else None,
        recipe.checkpoint.resume_from,
        recipe.logging.tensorboard,
    ]
    selection = select_files(train, evaluation, filter(None, others), RECIPE)
    for source in sources_of(data.train):
        if source.format == "datasets":
            refuse_foreign_files(source.path, files_of_dataset(source.plain()), selection, filter(None, others))
    return selection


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
