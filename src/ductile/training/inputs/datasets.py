"""Tokenising a recipe's data, and resolving its `auto` settings."""

import functools
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import xxhash

from ductile.checkpoint.reader import Progress, no_progress
from ductile.data.cache import Cache, open_cache
from ductile.data.corpus import LONG_ROW_CHOICES, Corpus, is_dataset, is_in_place, packed, prepare
from ductile.data.encode import Vocabulary
from ductile.data.source import LEAST_AUTO_LENGTH, Labels, RowKind, Settings
from ductile.errors import InputError
from ductile.models.description import CONFIG, Description
from ductile.models.limits import context_length, position_limit
from ductile.models.open import ADAPTATION
from ductile.models.probe import require_packable
from ductile.models.score_head import ScoreHead
from ductile.models.source.record import SOURCE
from ductile.models.tokens.configs import stop_ids
from ductile.recipe.data_keys import SourceKeys, sources_of
from ductile.recipe.keys import Recipe
from ductile.run.resume import About
from ductile.training.inputs.data_files import select_data
from ductile.training.inputs.holdout import split_holdout
from ductile.training.inputs.mixture import MixturePart, RecipeData, rows_of

Watch = Callable[[str], AbstractContextManager[Progress]]
"""Takes a label, and returns a context that shows a progress bar."""

MOST_LOST_SHARE = 0.1


def unwatched(label: str) -> AbstractContextManager[Progress]:
    return nullcontext(no_progress)


def read_data(
    recipe: Recipe,
    description: Description,
    module: Any,
    watch: Watch = unwatched,
    saved: About | None = None,
    own: bool = True,
    kind: RowKind = "text",
) -> RecipeData:
    """Return the recipe's training and evaluation rows.

    `saved` describes the checkpoint to resume from, and `own` says whether it is this run's. The `auto` settings keep
    the checkpoint's values, unless it belongs to another run that trained on other data.
    """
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
        groups = self._by_kind(sources) if sources[0].weight is None else [(source,) for source in sources]
        # With `auto`, the pass that finds the length also gives the rows, unless it has split a text elsewhere.
        stretched = replace(settings, pack=False, stretch_to=self._most)
        firsts = [self._prepare(group, stretched) if auto else None for group in groups]
        if length == "auto":
            length = max(self._length_for(first, self._least) for first in firsts if first)
        train, pack_now = [], data.pack and not data.holdout  # A packed row mixes records, so holding out comes first.
        for group, corpus in zip(groups, firsts, strict=True):
            if not (corpus and self._serves(corpus, length)):
                corpus = self._prepare(group, replace(settings, max_length=length, pack=pack_now))
            elif pack_now and not corpus.in_place:
                corpus = packed(corpus, length, self._cache)
            train.append(self._part(group, corpus, length))

        evaluation = []
        held_out = sources_of(data.eval) if data.eval else ()
        for group in self._by_kind(held_out, for_evaluation=True):
            longer = length  # Evaluation may have longer rows, since training must not depend on it.
            corpus = self._prepare(
                group, replace(stretched if auto else settings, max_length=length), for_evaluation=True
            )
            if auto:
                longer = self._length_for(corpus, length)
                corpus = packed(corpus, longer, self._cache) if data.pack and not corpus.in_place else corpus
            evaluation.append(self._part(group, corpus, longer))

        parts = [*train, *evaluation]
        if data.holdout:
            train, held = split_holdout(train, data.holdout, "holdout" if data.eval else "")
            train, evaluation = [*map(self._packed, train)], [*evaluation, *map(self._packed, held)]
        if sources[0].weight is None:  # With these weights, an epoch has each row once.
            train = [replace(part, weight=float(len(part.corpus.rows))) for part in train]
        # A resumed run is never refused for data that it has already trained on.
        unasked = data.long_chats == "auto" and settings.long_chats == "drop"
        if unasked and not (saved and rows_of(train).fingerprint == saved.data):
            for part in parts:
                self._refuse_great_loss(part)
        settled = data.model_copy(update={"max_length": length, "long_chats": policy})
        remarks = [*self._files.notices, *self._past_the_context(parts)]
        if auto and not saved and length > self._least:
            remarks.append(f"data.max_length is {length:,}, for the longest row that cannot be split.")
        return RecipeData(self._recipe.model_copy(update={"data": settled}), auto, train, evaluation, remarks)

    def _packed(self, part: MixturePart) -> MixturePart:
        if not self._recipe.data.pack or part.corpus.in_place:
            return part
        return replace(part, corpus=packed(part.corpus, part.max_length, self._cache))

    def _by_kind(self, sources: Sequence[SourceKeys], for_evaluation: bool = False) -> list[Sequence[SourceKeys]]:
        """Group sources by their names, with the token files apart from the data that is cached."""
        files = self._files.evaluation if for_evaluation else self._files.train
        groups: dict[object, list[SourceKeys]] = {}
        for source in sources:
            groups.setdefault((source.name, is_in_place(source.plain(), files.__getitem__)), []).append(source)
        return list(groups.values())

    def _prepare(self, group: Sequence[SourceKeys], settings: Settings, for_evaluation: bool = False) -> Corpus:
        files = self._files.evaluation if for_evaluation else self._files.train
        if is_in_place(group[0].plain(), files.__getitem__):  # whose rows cannot be packed afterwards
            settings = replace(settings, pack=self._recipe.data.pack)
        with self._watch("Tokenising") as progress:
            plain = [one.plain(self._kind) for one in group]
            plain = [replace(one, for_evaluation=for_evaluation and is_dataset(one)) for one in plain]
            return prepare(plain, settings, self._vocabulary, self._cache, progress, files.__getitem__)

    def _length_for(self, corpus: Corpus, least: int) -> int:
        return max(least, corpus.summary.longest, min(corpus.summary.longest_unsplit, self._most))

    def _serves(self, stretched: Corpus, length: int) -> bool:
        """Whether the rows of the pass that resolved `auto` equal those that `max_length: length` would give."""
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
        if name not in (ADAPTATION, SOURCE):  # which only a resume has, and which would make it tokenise again
            digest.update(f"{name} {xxhash.xxh3_128_hexdigest(data)}".encode())
    return Vocabulary(functools.cache(description.tokenizer), digest.hexdigest(), stop_ids(description))
