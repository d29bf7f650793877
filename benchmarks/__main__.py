"""Run all benchmarks, or the named ones, and write the performance page from the stored results."""

import argparse
import inspect
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

from benchmarks import IN_BF16, MINUTES, page, results
from benchmarks.common import PRECISION
from benchmarks.gpu import page as gpu_page


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MINUTES))
    parser.add_argument("--page", action="store_true", help="measure nothing, and only write the page")
    parser.add_argument("--quick", action="store_true", help="try tiny jobs, and write to runs/benchmarks")
    parser.add_argument(
        "--gpu", type=Path, metavar="FOLDER", help="as --page, after storing what `make gpu` wrote there"
    )
    asked = parser.parse_args(arguments)
    if unknown := [name for name in asked.names if name not in MINUTES]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from: {', '.join(MINUTES)}")
    if (asked.page or asked.gpu) and asked.names:
        parser.error(f"{'--page' if asked.page else '--gpu'} measures nothing, so it takes no names")

    places = results.places(asked.quick)
    if asked.gpu:
        try:
            gpu_page.store(asked.gpu, places.gpu_results)
        except ValueError as error:
            parser.error(str(error))
    names = [] if asked.page or asked.gpu else [name for name in MINUTES if name in (asked.names or MINUTES)]
    if PRECISION != "bf16" and not asked.quick and (unfit := [name for name in names if name in IN_BF16]):
        if asked.names:
            parser.error(f"{unfit[0]} is measured in bf16, for which this machine has no instructions")
        print(f"This machine has no bf16 instructions, so these keep their stored results: {', '.join(unfit)}")
        names = [name for name in names if name not in unfit]
    if names and not asked.quick:
        print(f"This takes about {sum(MINUTES[name] for name in names):.1f} minutes on 2 idle cores.", flush=True)
    failed = [name for name in names if not _run(name, asked.quick, places)]
    if stored := results.load(places.results):
        for path, text in page.render(stored, places.page, gpu_page.load(places.gpu_results)).items():
            path.write_text(text)
            print(f"Wrote {path}")
    else:
        print(f"There are no results in {places.results}, so the page is as it was.", file=sys.stderr)
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed) or not stored)


def _run(name: str, quick: bool, places: results.Places) -> bool:
    """Whether all went well. A benchmark that raises keeps its earlier result."""
    print(name if quick else f"{name}: about {MINUTES[name]} minutes", flush=True)
    started = time.perf_counter()
    try:
        measure = import_module(f"benchmarks.{name}").measure
        if quick and "quick" not in inspect.signature(measure).parameters:
            print(f"{name} has no quick form, and is left out", flush=True)
            return True
        result = measure(quick=True) if quick else measure()
        results.save(places.results, name, result, time.perf_counter() - started)
        faults = page.faults_of(name, result)
    except (Exception, SystemExit):
        faults = [traceback.format_exc()]
    for fault in faults:
        print(f"{name}: {fault}", file=sys.stderr, flush=True)
    print(f"{name} took {(time.perf_counter() - started) / 60:.1f} minutes", flush=True)
    return not faults


if __name__ == "__main__":
    sys.exit(main())
