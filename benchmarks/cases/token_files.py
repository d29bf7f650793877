"""Opening a token file and reading shuffled rows, as the file grows. The files are sparse, so no disk is timed."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.case import Case
from benchmarks.harness.processes import in_new_process
from benchmarks.page.markdown import blocks, table
from ductile.data.cache import open_cache
from ductile.data.corpus import prepare
from ductile.data.encode import Vocabulary
from ductile.data.order import Order
from ductile.data.source import Settings, Source
from ductile.training.inputs.holdout import split_holdout
from ductile.training.inputs.mixture import MixturePart, rows_of
from ductile.training.machine import peak_memory_mb

_LENGTH, _ROWS = 2048, 2000


def _timed(size: int) -> dict[str, float]:
    before = peak_memory_mb(torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder, open_cache(folder) as cache:
        (path := Path(folder, "tokens.bin")).touch()
        os.truncate(path, size)
        started = time.perf_counter()
        source, vocabulary = Source(str(path), dtype="uint16"), Vocabulary(lambda: None, "")
        corpus = prepare([source], Settings(_LENGTH, 50_000), vocabulary, cache)
        rows = rows_of(split_holdout([MixturePart("", 1.0, corpus, _LENGTH)], 0.01, "")[0])
        order = Order(len(rows.rows), 8, 1, 0, True, in_place=rows.in_place)
        opened = time.perf_counter()
        for position in range(_ROWS):
            rows.rows[order.row_at(position)]
        rate = _ROWS / (time.perf_counter() - opened)
    memory = peak_memory_mb(torch.device("cpu")) - before
    return {"bytes": size, "seconds": opened - started, "rows_a_second": rate, "memory_mb": memory}


def measure(quick: bool = False) -> dict[str, Any]:
    return {"runs": [in_new_process(_timed, size) for size in ([10**7] if quick else [4 * 10**9, 4 * 10**12])]}


def section(result: dict[str, Any]) -> str:
    rows = (
        [f"{r['bytes'] / 1e9:,g}", f"{r['seconds']:.2f}", f"{r['rows_a_second']:,.0f}", f"{r['memory_mb']:,.0f}"]
        for r in result["runs"]
    )
    return blocks(
        f"""`python -m benchmarks token_files`: a [token file](token-files.md) is opened, 1% is held out, and {_ROWS:,}
        shuffled rows of {_LENGTH:,} tokens are read. The file is sparse, so a real one adds its storage's time for
        1,024 reads at the start and one for each row. Each line is one try.""",
        table(["File, GB", "Seconds to open", "Rows a second", "Added peak MB"], rows),
    )


CASE = Case("Token files", 125, 0.2, measure, section)
