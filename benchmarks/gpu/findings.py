"""How a child process hands its findings to `make gpu`: a line at a time, so that a crash loses none."""

import json
import os
import traceback
from typing import Any


def note(**finding: Any) -> None:
    """Append a finding to the file that `make gpu` reads, or print it if the module was started by hand."""
    if path := os.environ.get("GPU_FINDINGS"):
        with open(path, "a") as file:
            file.write(json.dumps(finding) + "\n")
    else:
        print(json.dumps(finding), flush=True)


def reason(error: BaseException) -> str:
    """Return the end of an error's traceback."""
    return "".join(traceback.format_exception(error))[-1500:]
