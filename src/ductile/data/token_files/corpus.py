"""From sources of token files to a corpus. The checks and the fingerprint read only a sample of each file."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ductile.data.encode import Vocabulary
from ductile.data.readers.locate import Found, reading
from ductile.data.source import Settings, Source
from ductile.data.summary import Finding, Summary
from ductile.data.token_files.formats import TokenFile, open_token_file
from ductile.data.token_files.rows import SAMPLES, FileRows, Spaced, TokenRows, describe_outside, outside_vocabulary
from ductile.errors import InputError
from ductile.hub.sharing import once_a_host

_MOST_BAD_SHARE = 0.1  # More bad rows than this mean another tokenizer or dtype, and not damage.
_LEAST_PAIRS = 32  # of tokens, from which to judge the dtype
_PACKED = "the count of targets includes each document's first token, which is none"
_SKIPPED = "rows with tokens outside the vocabulary are skipped as they come"


def read_in_place(
    sources: Sequence[Source], settings: Settings, vocabulary: Vocabulary, find: Callable[[str], Found]
) -> tuple[TokenRows, Summary, list[str], list[str]]:
    """Return the fields of a `Corpus`: the rows, their summary, the files' names, and the files that are not data."""
    paths = ", ".join(source.path for source in sources)
    opened = [(source, open_token_file(file, source.dtype)) for source in sources for file in find(source.path)[0]]
    files = []
    for source, file in opened:
        if file.width > settings.unsplit_limit:
            limit = f"{settings.unsplit_limit}" + ", the model's context" * bool(settings.stretch_to)
            raise InputError(f"{file.name} has rows of {file.width} tokens, and data.max_length is {limit}")
        eos_ids = _eos_ids(source, vocabulary) if settings.pack and not file.index else ()
        files.append(FileRows(file, file.width or settings.max_length, settings.pack, eos_ids, SAMPLES // len(opened)))

    names = [file.name for _, file in opened]
    checked = once_a_host((names, sources, settings), lambda: [_check(file, settings) for file in files])
    digests, ended, damaged = zip(*checked, strict=True)
    for source in sources if settings.pack else ():
        own = [n for n, (its_source, file) in enumerate(opened) if its_source is source and not file.index]
        if own and source.eos_id is None and not any(ended[n] for n in own):
            raise InputError(
                f"data.pack needs to know where the documents of {source.path} end, and the model's end token is not "
                "in its samples. Set the source's `eos_id`, or leave data.pack out to train across documents"
            )
    if not (rows := TokenRows(files, digests, settings)):
        raise InputError(f"the data file {paths} has no rows")
    summary = _counted(Summary(xxhash.xxh3_128_hexdigest(" ".join(digests).encode())), rows.lengths())
    summary.longest_unsplit = max(file.width for _, file in opened)
    summary.splits = sum(not one.file.width and one.file.count > one.length for one in files)
    shapes = Counter[str]()
    for number, one in enumerate(files):
        shapes[f"{one.file.kind} {one.file.dtype.name}, in place"] += one.count
        for note in [_PACKED] * settings.pack + [_SKIPPED] * damaged[number]:
            summary.notes.setdefault(note, Finding()).add(number, "")
    return rows, replace(summary, shapes=dict(shapes)), names, [n for source in sources for n in find(source.path)[1]]


def hold_out_spaced(rows: TokenRows, summary: Summary, count: int) -> list[tuple[Spaced, Summary]]:
    """Return the rows without `count` evenly spaced ones, and then those. The caller gives them their fingerprints."""
    rest, held = Spaced(rows, count, taken=False), Spaced(rows, count, taken=True)
    return [(rest, _counted(summary, rows.lengths(rest))), (held, _counted(Summary(), rows.lengths(held)))]


def _counted(summary: Summary, lengths: dict[int, int]) -> Summary:
    targets = sum((length - 1) * count for length, count in lengths.items())
    return replace(summary, lengths=lengths, targets=targets, longest=max(lengths))


def _eos_ids(source: Source, vocabulary: Vocabulary) -> tuple[int, ...]:
    if source.eos_id is not None:
        return (source.eos_id,)
    try:
        eos = vocabulary.load().eos_token_id
    except InputError:  # The model has no tokenizer.
        eos = None
    return tuple(vocabulary.stop_ids) if eos is None else (eos,)


def _check(rows: FileRows, settings: Settings) -> tuple[str, bool, bool]:
    """Refuse a file whose samples are bad. Return its digest, and whether they hold an end token, and a bad row."""
    file, size = rows.file, settings.vocabulary
    with reading(file.name):
        blocks, digest = list(rows.sample()), rows.digest()
    if file.kind == "raw" and blocks:
        _refuse_half_tokens(file, np.concatenate([tokens for _, tokens in blocks]), size)
    places = (start + outside_vocabulary(tokens, size) for start, tokens in blocks)
    bad = {row for place in places for row in np.unique(place // rows.length)}
    many = len(bad) > max(1, _MOST_BAD_SHARE * sum(len(tokens) for _, tokens in blocks) / rows.length)
    if bad and (many or settings.bad_rows != "skip"):
        start, tokens = next(block for block in blocks if len(outside_vocabulary(block[1], size)))
        advice = "Check its tokenizer and its dtype" + ("" if many else ", or set data.bad_rows: skip")
        raise InputError(f"{describe_outside(file, start, tokens, size)}. {advice}")
    return digest, any(bool(np.isin(tokens, rows.eos_ids).any()) for _, tokens in blocks), bool(bad)


def _refuse_half_tokens(file: TokenFile, tokens: NDArray[Any], vocabulary: int) -> None:
    """With too narrow a dtype each id is read as a low and a high half, and both may be inside the vocabulary."""
    highest = (vocabulary - 1) >> (8 * file.dtype.itemsize)
    low, high = tokens[0::2], tokens[1::2]
    if len(high) >= _LEAST_PAIRS and int(high.max()) <= highest < int(low.max()):
        raise InputError(
            f"every second token of {file.name} is {'0' if not highest else f'at most {highest}'}, so its ids are "
            f"wider than {file.dtype.name}. Correct the source's `dtype`"
        )
