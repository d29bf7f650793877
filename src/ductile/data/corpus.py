"""From sources to numbered rows, which are read and tokenised once and then memory-mapped from the cache."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import xxhash

from ductile.checkpoint.reader import Progress, no_progress
from ductile.data.cache import Cache
from ductile.data.documents import DocumentMaker
from ductile.data.encode import Vocabulary
from ductile.data.order import proportions
from ductile.data.packing import pack
from ductile.data.readers.arrow import is_saved_dataset, open_dataset, read_dataset
from ductile.data.readers.locate import DataFile, Found, find_files
from ductile.data.readers.records import read_records
from ductile.data.rows import Row, Rows
from ductile.data.source import Record, Settings, Skip, Source
from ductile.data.stored_rows import Chained, write_rows
from ductile.data.summary import Summary
from ductile.errors import InputError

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


@dataclass(frozen=True, eq=False)
class _Input:
    """One data file, or one Hugging Face dataset with its Arrow files."""

    name: str
    source: Source
    files: list[DataFile]
    dataset: Any = None

    def records(
        self, advance: Callable[[float], None], note: Callable[[str], None], skip: Skip | None
    ) -> Iterator[Record]:
        if self.dataset is not None:
            return read_dataset(self.name, self.dataset, advance, skip)
        return read_records(self.files[0], self.source, advance, note, skip)


def is_dataset(source: Source) -> bool:
    return source.format == "datasets" or (
        source.format == "auto" and is_saved_dataset(os.path.expanduser(source.path))
    )


def prepare(
    sources: Sequence[Source],
    settings: Settings,
    vocabulary: Vocabulary,
    cache: Cache,
    progress: Progress = no_progress,
    find: Callable[[str], Found] = find_files,
) -> Corpus:
    """Return the sources' rows from the cache, reading and tokenising the files first if they are not there."""
    inputs, skipped = [], []
    for source in sources:
        if is_dataset(source):
            dataset = open_dataset(source)
            inputs.append(_Input(source.path, source, [DataFile(f["filename"]) for f in dataset.cache_files], dataset))
        else:
            files, others = find(source.path)
            inputs += [_Input(file.name, source, [file]) for file in files]
            skipped += others
    names = [one.name for one in inputs]

    def contents() -> list[object]:
        return [(replace(one.source, path=""), [(f.format, cache.digest(f)) for f in one.files]) for one in inputs]

    def fill(folder: Path) -> Summary:
        summary = Summary()
        documents = _documents(inputs, DocumentMaker(vocabulary, settings, summary), progress)
        rows = pack(documents, settings.max_length) if settings.pack else documents
        summary.fingerprint = write_rows(folder, map(summary.count, rows))
        paths = ", ".join(source.path for source in sources)
        if not summary.rows:
            reasons = "".join(f". Left out: {line}" for line in summary.drop_lines(names))
            advice = f". Long rows cost 100% of the targets. {LONG_ROW_CHOICES}" if summary.lost_targets else ""
            raise InputError(f"the data file {paths} has no rows{reasons}{advice}")
        if contents() != before:
            raise InputError(f"{paths} changed while it was being read")
        return summary

    with ExitStack() as downloads:
        for file in (file for one in inputs for file in one.files):
            downloads.enter_context(closing(file))
        before = contents()
        return Corpus(*cache.entry((before, settings, vocabulary.digest), fill), names, skipped)


def packed(corpus: Corpus, length: int, cache: Cache) -> Corpus:
    """Pack an unpacked corpus. The result equals what `prepare` gives with packing at this `length`."""

    def fill(folder: Path) -> Summary:
        counts = Summary()
        counts.fingerprint = write_rows(folder, map(counts.count, pack(corpus.rows, length)))
        return counts

    rows, counts = cache.entry(("packed", corpus.summary.fingerprint, length), fill)
    summary = replace(corpus.summary, fingerprint=counts.fingerprint, lengths=counts.lengths, targets=counts.targets)
    return replace(corpus, rows=rows, summary=summary)


def mix(corpora: Sequence[Corpus], weights: Sequence[float]) -> Rows:
    """Combine corpora into one sequence of rows, with the weights by which `Order` samples from each."""
    counts = Counter[str]()
    for corpus in corpora:
        counts.update(corpus.summary.ends)
    ends = tuple(end for end, _ in counts.most_common())
    if len(corpora) == 1:
        return Rows(corpora[0].rows, corpora[0].summary.fingerprint, ends=ends)
    shares: list[tuple[str, Fraction]] = [
        (corpus.summary.fingerprint, share) for corpus, share in zip(corpora, proportions(weights), strict=True)
    ]
    return Rows(
        Chained([corpus.rows for corpus in corpora]),
        xxhash.xxh3_128_hexdigest(" ".join(f"{fingerprint} {share}" for fingerprint, share in shares).encode()),
        tuple((len(corpus.rows), weight) for corpus, weight in zip(corpora, weights, strict=True)),
        ends,
    )


def _documents(inputs: Sequence[_Input], maker: DocumentMaker, progress: Progress) -> Iterator[Row]:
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
