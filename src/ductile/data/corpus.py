"""From sources to numbered rows, which are read and tokenised once and then memory-mapped from the cache."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from ductile.checkpoint.reader import Progress, no_progress
from ductile.data.cache import Cache
from ductile.data.documents import DocumentMaker, Maker
from ductile.data.encode import Vocabulary
from ductile.data.examples.labels import LabelSurvey
from ductile.data.examples.maker import ExampleMaker
from ductile.data.order import proportions
from ductile.data.packing import pack
from ductile.data.readers.arrow import is_saved_dataset, open_dataset, read_dataset
from ductile.data.readers.locate import DataFile, Found, find_files
from ductile.data.readers.records import read_records
from ductile.data.row_sequences import Chained
from ductile.data.rows import Row, Rows
from ductile.data.source import BadRows, Labels, Record, Settings, Skip, Source, at
from ductile.data.stored_rows import write_rows
from ductile.data.summary import Summary
from ductile.data.token_files.corpus import read_in_place
from ductile.data.token_files.formats import holds_tokens
from ductile.errors import InputError, some
from ductile.hub.sharing import once_a_host

T = TypeVar("T")

LONG_ROW_CHOICES = (
    "Raise data.max_length, or set data.long_chats to `truncate` (learn their beginnings), `split` (learn all, but in "
    "parts that do not see each other) or `drop`"
)


@dataclass(frozen=True, eq=False)
class Corpus:
    """The rows of one or more sources, concatenated."""

    rows: Sequence[Row]
    summary: Summary
    names: list[str]  # the files' names, indexed by the file numbers in `summary`
    skipped: list[str]  # files in a folder that are not data
    in_place: bool = False  # the rows are read from token files, and not from the cache


@dataclass(frozen=True, eq=False)
class _Input:
    """One data file, or one Hugging Face dataset, which is opened only if this rank has to read it."""

    name: str
    source: Source
    file: DataFile | None = None

    @functools.cached_property
    def _dataset(self) -> Any:
        return open_dataset(self.source)

    @functools.cached_property
    def files(self) -> list[DataFile]:
        return [self.file] if self.file else [DataFile(file["filename"]) for file in self._dataset.cache_files]

    def records(
        self, advance: Callable[[float], None], note: Callable[[str], None], skip: Skip | None
    ) -> Iterator[Record]:
        if self.file:
            return read_records(self.file, self.source, advance, note, skip)
        return read_dataset(self.name, self._dataset, advance, skip)


def is_dataset(source: Source) -> bool:
    return source.format == "datasets" or (
        source.format == "auto" and is_saved_dataset(os.path.expanduser(source.path))
    )


def is_in_place(source: Source, find: Callable[[str], Found]) -> bool:
    return not is_dataset(source) and holds_tokens(source, find(source.path)[0])


def prepare(
    sources: Sequence[Source],
    settings: Settings,
    vocabulary: Vocabulary,
    cache: Cache,
    progress: Progress = no_progress,
    find: Callable[[str], Found] = find_files,
) -> Corpus:
    """Return the sources' rows from the cache, reading and tokenising the files first if they are not there.

    Token files are read in place. Either all the sources must be such files, or none.
    """
    if sources[0].kind == "text" and is_in_place(sources[0], find):
        return Corpus(*read_in_place(sources, settings, vocabulary, find), in_place=True)
    inputs, skipped = _find_inputs(sources, find)
    names, paths = [one.name for one in inputs], ", ".join(source.path for source in sources)

    def fill(contents: str, folder: Path) -> Summary:
        summary = Summary()
        maker = (DocumentMaker if sources[0].kind == "text" else ExampleMaker)(vocabulary, settings, summary)
        documents = _documents(inputs, maker, progress)
        rows = pack(documents, settings.max_length) if settings.pack else documents
        summary.fingerprint = write_rows(folder, map(summary.count, rows))
        if not summary.rows:
            reasons = "".join(f". Left out: {line}" for line in summary.drop_lines(names))
            advice = f". Long rows cost 100% of the targets. {LONG_ROW_CHOICES}" if summary.lost_targets else ""
            raise InputError(f"the data file {paths} has no rows{reasons}{advice}")
        if _contents(inputs, cache) != contents:
            raise InputError(f"{paths} changed while it was being read")
        return summary

    def look_up(contents: str) -> Corpus:
        key, shown = (contents, settings, vocabulary.digest), _shown(paths, settings.max_length, settings.pack)
        return Corpus(*cache.entry(key, functools.partial(fill, contents), shown), names, skipped)

    return _first_on_one_rank(inputs, cache, (settings, vocabulary.digest), look_up)


def find_labels(
    sources: Sequence[Source],
    names: Sequence[str] | None,
    bad_rows: BadRows,
    cache: Cache,
    find: Callable[[str], Found] = find_files,
) -> Labels:
    """Return the classes, or the number of values, that labelled sources have. It tokenises nothing.

    `names` are the user's own, if there are any.
    """
    inputs, _ = _find_inputs(sources, find)
    skip = (lambda place, cause: None) if bad_rows == "skip" else None

    def read() -> Labels:
        survey = LabelSurvey(sources[0].kind, names)
        for one in inputs:
            for place, row in one.records(lambda share: None, lambda note: None, skip):
                with at(one.name, place, skip):
                    survey.add(row, one.source)
        return survey.labels(", ".join(source.path for source in sources))

    key = names, bad_rows
    return _first_on_one_rank(inputs, cache, key, lambda contents: cache.remember(Labels, (contents, key), read))


def _find_inputs(sources: Sequence[Source], find: Callable[[str], Found]) -> tuple[list[_Input], list[str]]:
    """Return the inputs, and the files in folders that are not data."""
    inputs, skipped = [], []
    for source in sources:
        if source.kind != "text" and is_in_place(source, find):
            raise InputError(f"{source.path} holds token files, which have no labels or pairs for this objective")
        if is_dataset(source):
            inputs.append(_Input(source.path, source))
        else:
            files, others = find(source.path)
            inputs += [_Input(file.name, source, file) for file in files]
            skipped += others
    return inputs, skipped


def _first_on_one_rank(inputs: Sequence[_Input], cache: Cache, key: object, look_up: Callable[[str], T]) -> T:
    """Call `look_up` with a hash of the inputs, to take a result from the cache or to put it there.

    One rank of the host downloads, hashes and reads the inputs. The others get the hash from it, and find the result.
    """

    def first() -> str:
        look_up(contents := _contents(inputs, cache))
        return contents

    with ExitStack() as downloads:
        for file in (one.file for one in inputs if one.file):
            downloads.enter_context(closing(file))
        return look_up(once_a_host((cache.folder, [(one.name, one.source) for one in inputs], key), first))


def _contents(inputs: Sequence[_Input], cache: Cache) -> str:
    parts = [(replace(one.source, path=""), [(f.format, cache.digest(f)) for f in one.files]) for one in inputs]
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def _shown(paths: str, length: int, pack: bool) -> str:
    """Describe a cache entry for `ductile cache`."""
    return f"{paths} ({'packed, ' * pack}max_length {length})"


def packed(corpus: Corpus, length: int, cache: Cache) -> Corpus:
    """Pack an unpacked corpus. The result equals what `prepare` gives with packing at this `length`."""

    def fill(folder: Path) -> Summary:
        counts = Summary()
        counts.fingerprint = write_rows(folder, map(counts.count, pack(corpus.rows, length)))
        return counts

    rows, counts = cache.entry(
        ("packed", corpus.summary.fingerprint, length), fill, _shown(some(corpus.names), length, True)
    )
    summary = replace(corpus.summary, fingerprint=counts.fingerprint, lengths=counts.lengths, targets=counts.targets)
    return replace(corpus, rows=rows, summary=summary)


def mix(corpora: Sequence[Corpus], weights: Sequence[float]) -> Rows:
    """Combine corpora into one sequence of rows, with the weights by which `Order` samples from each."""
    counts = Counter[str]()
    for corpus in corpora:
        counts.update(corpus.summary.ends)
    ends = tuple(end for end, _ in counts.most_common())
    in_place = tuple(corpus.in_place for corpus in corpora)
    if len(corpora) == 1:
        return Rows(corpora[0].rows, corpora[0].summary.fingerprint, ends=ends, in_place=in_place)
    shares: list[tuple[str, Fraction]] = [
        (corpus.summary.fingerprint, share) for corpus, share in zip(corpora, proportions(weights), strict=True)
    ]
    return Rows(
        Chained([corpus.rows for corpus in corpora]),
        xxhash.xxh3_128_hexdigest(" ".join(f"{fingerprint} {share}" for fingerprint, share in shares).encode()),
        tuple((len(corpus.rows), weight) for corpus, weight in zip(corpora, weights, strict=True)),
        ends,
        in_place,
    )


def _documents(inputs: Sequence[_Input], maker: Maker[Any], progress: Progress) -> Iterator[Row]:
    sizes = [sum(file.size() for file in one.files) for one in inputs]
    total, done, shown = max(sum(sizes), 1), 0, -1

    def advance(before: int, size: int, share: float) -> None:
        nonlocal shown
        if (now := before + int(size * share)) != shown:
            progress(shown := now, total)

    for number, (one, size) in enumerate(zip(inputs, sizes, strict=True)):
        note = functools.partial(maker.note, file=number)
        records = one.records(functools.partial(advance, done, size), note, maker.skipper(number))
        yield from maker.add_file(number, one.name, records, one.source)
        done += size
    yield from maker.flush()
    progress(total, total)
