"""Run all benchmarks, or the named ones, and write the performance page from the stored results."""

import argparse
import sys
import time
import traceback
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.case import Case, find_cases
from benchmarks.harness.devices import PRECISION
from benchmarks.page import document
from benchmarks.page import gpu as gpu_page


def main(arguments: list[str] | None = None) -> int:
    cases = find_cases()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(cases))
    parser.add_argument("--page", action="store_true", help="measure nothing, and only write the page")
    parser.add_argument("--quick", action="store_true", help="try tiny jobs, and write to runs/benchmarks")
    parser.add_argument(
        "--gpu", type=Path, metavar="FOLDER", help="as --page, after storing what `make gpu` wrote there"
    )
    asked = parser.parse_args(arguments)
    if unknown := [name for name in asked.names if name not in cases]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from: {', '.join(cases)}")
    if (asked.page or asked.gpu) and asked.names:
        parser.error(f"{'--page' if asked.page else '--gpu'} measures nothing, so it takes no names")

    places = results.places(asked.quick)
    if asked.gpu:
        try:
            gpu_page.store(asked.gpu, places.gpu_results)
        except ValueError as error:
            parser.error(str(error))
    names = [] if asked.page or asked.gpu else [name for name in cases if name in (asked.names or cases)]
    if PRECISION != "bf16" and not asked.quick and (unfit := [name for name in names if cases[name].needs_bf16]):
        if asked.names:
            parser.error(f"{unfit[0]} is measured in bf16, for which this machine has no instructions")
        print(f"This machine has no bf16 instructions, so these keep their stored results: {', '.join(unfit)}")
        names = [name for name in names if name not in unfit]
    if names and not asked.quick:
        print(f"This takes about {sum(cases[name].minutes for name in names):.1f} minutes on 2 idle cores.", flush=True)
    failed = [name for name in names if not _run(name, cases[name], asked.quick, places)]
    if stored := results.load(places.results):
        for path, text in document.render(cases, stored, places.page, gpu_page.load(places.gpu_results)).items():
            path.write_text(text)
            print(f"Wrote {path}")
    else:
        print(f"There are no results in {places.results}, so the page is as it was.", file=sys.stderr)
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed) or not stored)


def _run(name: str, case: Case, quick: bool, places: results.Places) -> bool:
    """Measure and store one case, and return whether it succeeded. A case that raises keeps its earlier result."""
    print(name if quick else f"{name}: about {case.minutes} minutes", flush=True)
    started = time.perf_counter()
    try:
        if quick and not case.has_quick_form:
            print(f"{name} has no quick form, and is left out", flush=True)
            return True
        result = case.measure(quick=True) if quick else case.measure()
        results.save(places.results, name, result, time.perf_counter() - started)
        faults = case.faults(result)
    except (Exception, SystemExit):
        faults = [traceback.format_exc()]
    for fault in faults:
        print(f"{name}: {fault}", file=sys.stderr, flush=True)
    print(f"{name} took {(time.perf_counter() - started) / 60:.1f} minutes", flush=True)
    return not faults


if __name__ == "__main__":
    sys.exit(main())
