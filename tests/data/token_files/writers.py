"""Writing token files as their makers do. Nothing here imports Ductile."""

import itertools
import random
import struct

import numpy as np

EOS = 2  # of the tiny models
MEGATRON_CODES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def documents(count, seed=0):
    generator = random.Random(seed)
    return [[*(generator.randrange(3, 101) for _ in range(generator.randint(1, 11))), EOS] for _ in range(count)]


def flat(parts):
    return [token for part in parts for token in part]


def write_raw(path, tokens, dtype="uint16"):
    path.parent.mkdir(exist_ok=True)
    np.array(tokens, dtype).tofile(path)
    return path


def write_llm_c(path, tokens):
    path.write_bytes(
        struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0") + np.array(tokens, "<u2").tobytes()
    )
    return path


def write_megatron(prefix, sentences_of_documents, dtype="uint16"):
    """Each document is a list of sequences. Returns the `.bin`."""
    lengths = [len(sequence) for sequence in flat(sentences_of_documents)]
    offsets = [np.dtype(dtype).itemsize * start for start in itertools.accumulate([0, *lengths])][:-1]
    firsts = [0, *itertools.accumulate(map(len, sentences_of_documents))]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(firsts))
    arrays = np.array(lengths, "<i4"), np.array(offsets, "<i8"), np.array(firsts, "<i8")
    path = write_raw(prefix.with_suffix(".bin"), flat(flat(sentences_of_documents)), dtype)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    return path
