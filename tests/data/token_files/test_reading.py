"""Token files as rows: formats, cutting, document boundaries, fingerprints and damage."""

import gzip
import itertools
import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ductile import InputError
from ductile.data.order import permuted
from ductile.data.token_files import mapped
from ductile.data.token_files import rows as token_rows
from ductile.errors import RowError
from ductile.training.inputs.holdout import split_holdout
from ductile.training.inputs.mixture import MixturePart
from tests.data.support import Reader, jsonl
from tests.data.token_files.writers import EOS, documents, flat, write_llm_c, write_megatron, write_raw

DOCUMENTS = documents(40)
TOKENS = flat(DOCUMENTS)
# Saved runs depend on these.
PINNED_ORDER = [421579110, 499756079, 796935225]
PINNED_PRINTS = ["ccdc2bf0c075cae9c6d5f88bde1b54ef", "700adc1a33c82f90f6755d9d1db8899a"]


@pytest.fixture
def rows_of(tmp_path):
    return lambda path, **options: Reader(tmp_path).path(path, **{"max_length": 7, "vocabulary": 101} | options)


def ids(corpus):
    return [row.input_ids.tolist() for row in corpus.rows]


def hold_out(corpus, count):
    return [part.corpus for (part,) in split_holdout([MixturePart("", 1.0, corpus, 0)], count, "")]


def cut(tokens, length):
    return [tokens[at : at + length] for at in range(0, len(tokens), length) if tokens[at + 1 : at + length]]


@pytest.mark.parametrize("pack", [False, True])
def test_every_format_and_dtype_gives_the_same_rows_and_fingerprint_and_nothing_is_cached(rows_of, tmp_path, pack):
    np.save(tmp_path / "little.npy", np.array(TOKENS, np.int64))
    np.save(tmp_path / "big.npy", np.array([TOKENS], ">u4"))
    write_megatron(tmp_path / "m", [[document[:1], document[1:]] for document in DOCUMENTS], "int32")
    sources = [
        *((tmp_path / name, {}) for name in ("little.npy", "big.npy", "m", "m.bin", "m.idx", "m.*")),
        (write_raw(tmp_path / "raw.bin", TOKENS), {"dtype": "uint16"}),
        (write_raw(tmp_path / "headerless.npy", TOKENS, "uint32"), {"dtype": "uint32"}),
        (write_llm_c(tmp_path / "c.bin", TOKENS), {}),
    ]
    corpora = [rows_of(path, pack=pack, **options) for path, options in sources]
    assert all(ids(corpus) == cut(TOKENS, 7) for corpus in corpora)
    assert len({corpus.summary.fingerprint for corpus in corpora}) == 1
    assert len({tuple(row.documents for row in corpus.rows) for corpus in corpora}) == 1
    assert os.listdir(tmp_path / ".cache") == []


sentences = st.lists(st.lists(st.integers(0, 100), max_size=4), max_size=3)


@settings(max_examples=60)
@given(st.lists(sentences, max_size=8).filter(lambda parts: len(flat(flat(parts))) > 1), st.integers(2, 9))
def test_packed_megatron_rows_are_parted_where_the_index_says(tmp_path_factory, parts, length):
    folder = tmp_path_factory.mktemp("megatron")
    corpus = Reader(folder).path(write_megatron(folder / "m", parts), max_length=length, pack=True)
    assert ids(corpus) == cut(flat(flat(parts)), length)
    owners = cut([number for number, document in enumerate(parts) for _ in flat(document)], length)
    for row, owner in zip(corpus.rows, owners, strict=True):
        assert (row.documents or (len(row),)) == tuple(Counter(owner).values())
        assert [label != -100 for label in row.labels[1:]] == [a == b for a, b in itertools.pairwise(owner)]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=4), st.integers(2, 6), st.data())
def test_rows_stay_inside_their_files_and_a_holdout_parts_them_exactly(tmp_path_factory, sizes, length, data):
    folder, numbers = tmp_path_factory.mktemp("shards"), itertools.count()
    shards = [list(itertools.islice(numbers, size)) for size in [*sizes, 14]]
    for number, tokens in enumerate(shards):
        write_raw(folder / f"{number}.bin", tokens)
    corpus = Reader(folder).path(folder, max_length=length, dtype="uint16")
    expected = flat(cut(tokens, length) for tokens in shards)
    assert ids(corpus) == expected
    rest, held = hold_out(corpus, count := data.draw(st.integers(1, len(expected) - 1)))
    assert (len(held.rows), sorted(ids(rest) + ids(held))) == (count, expected)
    for part in (corpus, rest, held):
        assert part.summary.lengths == Counter(map(len, part.rows))
        assert part.summary.targets == sum(row.targets for row in part.rows)


@settings(max_examples=40)
@given(st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_the_computed_shuffle_is_a_permutation(length, seed):
    assert sorted(permuted(index, length, seed) for index in range(length)) == list(range(length))


def test_the_computed_shuffle_scatters_neighbours_and_never_changes():
    places = np.array([permuted(index, 10**9, 1) for index in range(2000)])
    assert np.bincount(places // 10**8).min() > 150 and abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.1
    assert places[:3].tolist() == PINNED_ORDER


def test_the_fingerprint_never_changes(rows_of, tmp_path):
    path = write_raw(tmp_path / "a.bin", TOKENS)
    assert [rows_of(path, dtype="uint16", pack=pack).summary.fingerprint for pack in (False, True)] == PINNED_PRINTS


def test_each_line_of_a_two_dimensional_array_is_a_row(rows_of, tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(15, dtype=np.uint8).reshape(3, 5))
    assert ids(rows_of(path)) == cut(list(range(15)), 5)
    with pytest.raises(InputError, match=r"has rows of 5 tokens, and data\.max_length is 4"):
        rows_of(path, max_length=4)


def test_packing_needs_an_end_token_that_occurs(rows_of, tmp_path):
    path = write_raw(tmp_path / "a.bin", [1 if token == EOS else token for token in TOKENS])
    with pytest.raises(InputError, match="Set the source's `eos_id`"):
        rows_of(path, dtype="uint16", pack=True)
    assert rows_of(path, dtype="uint16", pack=True, eos_id=1, max_length=99).rows[0].documents[0] == len(DOCUMENTS[0])


def edited(path, change):
    path.write_bytes(change(path.read_bytes()))
    return path


def saved(path, array, **options):
    np.save(path / "a.npy", array, **options)
    return path / "a.npy"


def megatron(folder, suffix=".idx", change=bytes, dtype="uint16"):
    path = write_megatron(folder / "a", [[document] for document in DOCUMENTS], dtype)
    edited(path.with_suffix(suffix), change)
    return path


def raw(folder, tokens=TOKENS, dtype="uint16"):
    return write_raw(folder / "a.bin", tokens, dtype)


U16 = {"dtype": "uint16"}
BAD = [
    (raw, {}, "set the source's `dtype`"),
    (raw, {"format": "tokens"}, "Set the source's `dtype`"),
    (raw, {"dtype": "uint16", "kind": "pairs"}, "no labels or pairs"),
    (lambda f: raw(f, dtype="uint32"), U16, "wider than uint16"),
    (lambda f: raw(f, TOKENS[:100]), {"dtype": "uint32", "bad_rows": "skip"}, "outside the model's vocabulary"),
    (lambda f: raw(f, [5, 6, 101]), U16, "the token 101 at position 2, outside the model's vocabulary of 101"),
    (lambda f: raw(f, [5, -100], "int32"), {"dtype": "int32"}, "the token -100 at position 1"),
    (lambda f: raw(f, []), U16, "has no rows"),
    (lambda f: edited(raw(f), lambda data: data[:-1]), U16, "no whole number of uint16"),
    (lambda f: edited(raw(f), gzip.compress), U16, "compressed with gzip"),
    (lambda f: edited(write_llm_c(f / "a.bin", TOKENS), lambda data: data[:-2]), {}, "its header says"),
    (lambda f: edited(saved(f, TOKENS), lambda data: data[:-8]), {}, "its header says"),
    (lambda f: edited(saved(f, TOKENS), lambda data: data[:40]), {}, "cannot be read"),
    (lambda f: saved(f, TOKENS), U16, "it holds int64"),
    (lambda f: saved(f, [0.5, 1]), {}, "it holds float64"),
    (lambda f: saved(f, np.array(DOCUMENTS, object), allow_pickle=True), {}, "it holds object"),
    (lambda f: saved(f, np.ones((2, 3), int).T), {}, "column by column"),
    (lambda f: saved(f, np.ones((2, 2, 2), int)), {}, r"the shape \(2, 2, 2\)"),
    (lambda f: megatron(f, ".bin", lambda data: data[:-2]), {}, "and its index describes"),
    (lambda f: megatron(f, change=lambda data: data[:-8]), {}, "the index's header says"),
    (lambda f: megatron(f, change=lambda data: data + bytes(40)), {}, "multimodal"),
    (lambda f: megatron(f, change=lambda data: b"TNTIDX" + data), {}, "not an index of Megatron's"),
    (lambda f: megatron(f, change=lambda data: data[:50] + b"\x7f" + data[51:]), {"pack": True}, "index is damaged"),
    (lambda f: megatron(f, dtype="float32"), {}, "dtype code 7"),
    (lambda f: megatron(f).unlink() or f / "a.idx", {}, "no .bin beside it"),
    (lambda f: (f / "b.jsonl").write_text(jsonl({"text": "a"})) and megatron(f).with_name("*"), {}, "and also"),
]


@pytest.mark.parametrize(("write", "options", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_file_is_refused_by_name(rows_of, tmp_path, write, options, message):
    with pytest.raises(InputError, match=message) as caught:
        rows_of(write(tmp_path), **options)
    assert str(tmp_path / "a.") in str(caught.value)


@settings(max_examples=80)
@given(st.sampled_from([megatron, lambda folder: saved(folder, TOKENS)]), st.integers(0, 10**6), st.integers(1, 255))
def test_a_damaged_header_or_index_is_refused_or_still_gives_the_tokens(tmp_path_factory, write, at, flip):
    path = write(folder := tmp_path_factory.mktemp("damaged"))
    data = bytearray((target := path.with_suffix(".idx") if path.suffix == ".bin" else path).read_bytes())
    data[at % (len(data) if target != path else 128)] ^= flip
    target.write_bytes(data)
    try:
        rows = list(Reader(folder).path(path, max_length=7, pack=True).rows)
    except InputError:
        return
    assert [row.input_ids.tolist() for row in rows] == cut(TOKENS, 7)
    assert all(min(row.documents, default=1) > 0 and sum(row.documents) in (0, len(row)) for row in rows)


def test_a_bin_that_holds_json_is_still_read_as_json(read):
    assert ids(read(jsonl({"input_ids": [3, 4]}), "rows.bin")) == [[3, 4]]


def test_a_file_may_be_touched_under_a_job_but_not_edited_or_cut(rows_of, tmp_path):
    rows = rows_of(path := raw(tmp_path), **U16).rows
    os.utime(path, (1, 1))
    assert rows[0].input_ids.tolist() == TOKENS[:7]
    raw(tmp_path, TOKENS[::-1])
    for _ in range(2):
        with pytest.raises(RowError, match="has changed since the job began"):
            rows[0]
    os.truncate(path, 0)
    with pytest.raises(RowError, match="its size has changed"):
        rows[-1]


def test_a_huge_file_is_only_sampled_and_thousands_of_files_are_not_all_kept_open(rows_of, tmp_path, monkeypatch):
    os.truncate(path := raw(tmp_path), 1 << 41)  # The rest is a hole.
    monkeypatch.setattr("ductile.data.token_files.corpus.SAMPLES", 8)
    asked, read = [], mapped.MappedFile.bytes
    monkeypatch.setattr(mapped.MappedFile, "bytes", lambda *given: asked.append(given[2]) or read(*given))
    rest, held = hold_out(rows_of(path, max_length=512, **U16), 10**7)
    assert (len(rest.rows), len(held.rows), len(held.rows[-1])) == (2**31 - 10**7, 10**7, 512)
    assert rest.rows[0].input_ids[:9].tolist() == TOKENS[:9] and sum(asked) < 40 * token_rows._SAMPLE_TOKENS

    before = len(os.listdir("/dev/fd"))
    for number in range(300):
        write_raw(tmp_path / f"many/{number}.bin", [3, 4])
    assert ids(rows_of(tmp_path / "many", **U16)) == [[3, 4]] * 300
    assert len(os.listdir("/dev/fd")) <= before + 128
