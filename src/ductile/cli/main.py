"""The `ductile` command. Each command imports what it needs when it runs, so that --help answers at once."""

import gc
import json
import os
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from ductile.cli import checkpoints
from ductile.cli.display import TrainingDisplay, complain, quote, say
from ductile.cli.durations import parse_duration, parse_wait
from ductile.errors import DuctileError, InputError
from ductile.training.signals import end_with_parent

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value]...", help="Override recipe keys, such as optimizer.lr=1e-4. Values are YAML."),
]


def _show_version(asked: bool) -> None:
    if asked:
        say(f"ductile {version('ductile')}")
        raise typer.Exit


@app.callback()
def _ductile(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Sharded training that ends on the same bits on any number of ranks."""


@app.command()
def train(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE.yaml", help="What to train, on what, and how.")],
    overrides: Overrides = None,
    ranks: Annotated[int | None, typer.Option(metavar="N", help="Start N ranks on this host.")] = None,
    stop_after_microbatches: Annotated[
        int | None,
        typer.Option(metavar="K", help="Run K more microbatches, counted over all ranks, then save and stop."),
    ] = None,
    time_limit: Annotated[
        str | None, typer.Option(metavar="TIME", help="Save and stop after this long, such as 90s, 50m or 1h30m.")
    ] = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume although the recipe or the data has changed.")
    ] = False,
    grace: Annotated[
        str, typer.Option(metavar="TIME", help="How long ranks have to save after a signal or after a rank dies.")
    ] = "10m",
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long a rank waits for another.")] = "30m",
    max_restarts: Annotated[
        int, typer.Option(metavar="N", help="With --ranks: give up after N restarts in a row that save nothing new.")
    ] = 3,
) -> None:
    """Start a run, or resume it on any number of ranks."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # SIGUSR1 kills torchrun, and its ranks must still save and exit.
        end_with_parent(signal.SIGTERM, os.getppid())
    started, length = time.time(), None if time_limit is None else parse_duration(time_limit)
    limits = parse_wait(grace, "--grace"), parse_wait(timeout, "--timeout")
    if max_restarts < 0:
        raise InputError(f"--max-restarts must not be negative, and is {max_restarts}")
    if stop_after_microbatches is not None and stop_after_microbatches < 0:
        raise InputError(f"--stop-after-microbatches must not be negative, and is {stop_after_microbatches}")
    from ductile.recipe.parser import read_recipe

    settings = read_recipe(recipe, overrides or ())
    from ductile.launch.elastic import launcher_age
    from ductile.launch.start import run
    from ductile.training.job import Request

    if length is not None and (age := launcher_age()):
        started = time.time() - age
    deadline = None if length is None else started + length
    request = Request(settings, stop_after_microbatches, deadline, accept_changes, *limits)
    outcome = run(request, ranks, max_restarts, TrainingDisplay)
    gc.freeze()  # Collecting torch's objects at exit would use up a second of the grace period.
    if outcome.message:
        complain(outcome.message)
    raise typer.Exit(outcome.code)


@app.command()
def status(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")],
    wait: Annotated[bool, typer.Option("--wait", help="First wait for a save that has outlived its job.")] = False,
) -> None:
    """Say how far a run has come. Exits 0 if it is finished, and 3 if it needs another job."""
    from ductile.files.location import locate
    from ductile.run.status import status_of
    from ductile.run.writers import Writers

    if wait:
        Writers(locate(run)).wait()
    say(str(found := status_of(run)))
    raise typer.Exit(0 if found.finished else 3)


@app.command()
def check(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE.yaml] [key=value]...", help="The recipe to check. By default, two random models."
        ),
    ] = None,
    ranks: Annotated[int | None, typer.Option(metavar="N", help="Start N ranks on this host.")] = None,
    folder: Annotated[
        str | None, typer.Option(metavar="DIR", help="A folder for temporary files. All hosts must share it.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long a rank waits for another.")] = "30m",
) -> None:
    """Test the kernels, train a few steps on all ranks and on fewer, and compare the bits. Exits 1 on any failure."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent(signal.SIGTERM, os.getppid())
    patience = parse_wait(timeout, "--timeout")
    from ductile.cli.check import read_arguments

    recipe, overrides = read_arguments(arguments or ())
    from ductile.check.launch import CheckRequest, run

    outcome = run(CheckRequest(recipe, overrides, folder, patience), ranks, TrainingDisplay())
    if outcome.message:
        complain(outcome.message)
    raise typer.Exit(outcome.code)


@app.command()
def data(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE.yaml", help="The recipe whose data to read.")],
    overrides: Overrides = None,
    row: Annotated[int, typer.Option(metavar="N", help="The row to show, counted from 1.")] = 1,
) -> None:
    """Show a recipe's row and token counts, and which tokens of a row are trained on. Loads no weights."""
    from ductile.cli.data import data_lines
    from ductile.recipe.parser import read_recipe

    *facts, text = data_lines(read_recipe(recipe, overrides or ()), row)
    for line in facts:
        say(line)
    quote(text)


@app.command()
def cache(
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="A recipe's data.cache. By default, ~/.cache/ductile.")
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Delete the entries that no job is using.")] = False,
    older_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Prune only entries unused for this long, such as 30d.")
    ] = None,
    down_to: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Prune the oldest only until this much is left, such as 50GB.")
    ] = None,
) -> None:
    """Show the cache of tokenised data, or prune it. This is safe while jobs are running."""
    from ductile.cli.cache import cache_lines

    for line in cache_lines(folder, prune, older_than, down_to):
        say(line)


@app.command()
def plan(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE.yaml", help="The job to plan.")],
    ranks: Annotated[int, typer.Option(metavar="N", help="The total number of ranks, on all hosts.")],
    overrides: Overrides = None,
    host_ranks: Annotated[int | None, typer.Option(metavar="N", help="Ranks per host. By default 8.")] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="List the layouts that fit in this much memory per rank, such as 80GB."),
    ] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="A host's memory, to offload to.")] = None,
    tflops: Annotated[float | None, typer.Option(metavar="N", help="The TFLOP/s that a rank achieves.")] = None,
    within_rate: Annotated[str | None, typer.Option(metavar="RATE", help="To a rank from its host's others.")] = None,
    between_rate: Annotated[str | None, typer.Option(metavar="RATE", help="From other hosts, such as 25GB/s.")] = None,
    copy_rate: Annotated[str | None, typer.Option(metavar="RATE", help="From host memory to a GPU.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Estimate memory, communication, step time and checkpoint size, without loading weights or starting ranks."""
    from ductile.cli.plan import parse_capacity, parse_rates, plan_lines
    from ductile.recipe.parser import read_recipe

    limits = parse_capacity(memory, "--memory"), parse_capacity(host_memory, "--host-memory")
    rates = parse_rates(tflops, within_hosts=within_rate, between_hosts=between_rate, copies=copy_rate)
    settings = read_recipe(recipe, overrides or ())
    from ductile.launch.worker import quieten_libraries
    from ductile.planning.layouts import plan

    quieten_libraries()
    result = plan(settings, ranks, host_ranks, *limits, rates)
    for line in [json.dumps(result, indent=2)] if as_json else plan_lines(result):
        say(line)


@app.command()
def report(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="A run folder, or several to compare. Their jobs may still be running."),
    ],
    output: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Where to write the page. By default, report.html or comparison.html in the first RUN."
        ),
    ] = None,
) -> None:
    """Write one HTML page with a run's curves, samples and restarts, or one that compares runs."""
    from ductile.cli.report import write_report

    say(f"Wrote {write_report(runs, output)}")


@app.command(hidden=True)
def rank(request: Path, launcher: int) -> None:
    """One of the processes that `train --ranks` starts."""
    end_with_parent(signal.SIGKILL, launcher)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Before training starts, Ctrl-C can exit with no save or traceback.
    from ductile.launch.start import serve

    serve(request, TrainingDisplay)


@app.command(hidden=True)
def check_rank(request: Path, launcher: int) -> None:
    """One of the processes that `check --ranks` starts."""
    end_with_parent(signal.SIGKILL, launcher)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from ductile.check.launch import serve

    serve(request, TrainingDisplay())


for command in (checkpoints.export, checkpoints.reshard, checkpoints.inspect, checkpoints.verify, checkpoints.diff):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="ductile")
    except DuctileError as error:
        complain(str(error))
        sys.exit(error.exit_code)
