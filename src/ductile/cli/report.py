"""`ductile report`."""

import os
from collections.abc import Sequence

from ductile.errors import InputError
from ductile.files.durable import locate, replace_file
from ductile.report.page import MAX_RUNS, render, render_comparison
from ductile.report.run import read_run
from ductile.run.journal import write_file

REPORT, COMPARISON = "report.html", "comparison.html"


def write_report(folders: Sequence[str], destination: str | None) -> str:
    """Write the HTML report of one run, or the comparison of several, and return its path."""
    if destination and not destination.lower().endswith((".html", ".htm")):
        raise InputError(f"--output must be a file whose name ends in .html, not {destination}")
    if len(folders) > MAX_RUNS:
        raise InputError(f"a report compares at most {MAX_RUNS} runs, not {len(folders)}")
    runs = [read_run(folder) for folder in folders]
    name, text = (REPORT, render(runs[0])) if len(runs) == 1 else (COMPARISON, render_comparison(runs))
    page = text.encode(errors="backslashreplace")
    if destination:
        replace_file(locate(destination), page)
    else:
        write_file(folders[0], name, page)
    return destination or os.path.join(folders[0], name)
