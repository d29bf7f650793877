"""`ductile report`."""

import os

from ductile.errors import InputError
from ductile.files.durable import locate, replace_file
from ductile.report.page import render
from ductile.report.run import read_run
from ductile.run.journal import write_file

REPORT = "report.html"


def write_report(run: str, destination: str | None) -> str:
    """Write the run's HTML report, and return its path."""
    if destination and not destination.lower().endswith((".html", ".htm")):
        raise InputError(f"--output must be a file whose name ends in .html, not {destination}")
    page = render(read_run(run)).encode(errors="backslashreplace")
    if destination:
        replace_file(locate(destination), page)
    else:
        write_file(run, REPORT, page)
    return destination or os.path.join(run, REPORT)
