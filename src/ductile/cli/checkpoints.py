"""The commands that read a checkpoint. Each imports what it needs when it runs, so that --help answers at once."""

import enum
import json
from typing import Annotated

import typer

from ductile.cli.display import byte_progress, complain, say, size
from ductile.cli.tables import summary_lines
from ductile.errors import DamagedError

CheckpointArgument = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A checkpoint folder, or a run folder for its newest checkpoint.")
]
Destination = Annotated[str, typer.Argument(metavar="DEST", help="A folder that does not exist yet.")]


class Precision(enum.StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def export(
    source: CheckpointArgument,
    destination: Destination,
    dtype: Annotated[Precision, typer.Option(help="The dtype of the weights. fp32 keeps every bit.")] = Precision.fp32,
    best: Annotated[bool, typer.Option("--best", help="Take the run's best checkpoint, not its newest.")] = False,
    merge: Annotated[
        bool, typer.Option("--merge", help="For a LoRA run: merge the adapters into the base model.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that the run began with, if it has moved.")
    ] = None,
    trained_only: Annotated[
        bool, typer.Option("--trained-only", help="Leave out what only that model has, such as an image tower.")
    ] = False,
    to_hub: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also upload it to this repository on huggingface.co.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Make a new repository public. By default it is private.")
    ] = False,
) -> None:
    """Write the published model with the trained weights in it, or for a LoRA run a PEFT adapter."""
    from ductile.cli.export import export_run

    options = {"merge": merge, "base": base, "trained_only": trained_only}
    export_run(source, destination, dtype, best=best, to_hub=to_hub, public=public, **options)


def reshard(
    source: CheckpointArgument,
    destination: Destination,
    ranks: Annotated[int, typer.Option(metavar="N", help="The rank count to write for.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[layout.key=value]...", help="The layout to write for.")
    ] = None,
) -> None:
    """Rewrite a checkpoint for another rank count or layout, with its optimizer state and pending gradients."""
    from ductile.checkpoint.reader import Checkpoint
    from ductile.checkpoint.reshard import reshard
    from ductile.recipe.parser import read_layout
    from ductile.run.resharding import layout_for_reshard

    ownership, replicas = layout_for_reshard(read_layout(overrides or ()), ranks, source)
    with byte_progress("Resharding") as progress:
        folder = reshard(source, destination, ranks, progress, ownership=ownership, replicas=replicas)
    saved = Checkpoint(source).manifest
    if saved.window and saved.window.present and not saved.window.fixed and saved.replicas not in (1, replicas):
        say(f"The pending sums of {saved.replicas} replicas were added up, in order.")
    say(f"Wrote {folder} for {ranks} rank{'s' if ranks > 1 else ''}. Train from it with checkpoint.resume_from.")


def inspect(
    source: CheckpointArgument, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show a checkpoint's step, pending gradients, layout, optimizer roles and sizes."""
    from ductile.checkpoint.reader import Checkpoint
    from ductile.checkpoint.summary import summarise

    checkpoint = Checkpoint(source)
    checkpoint.check_files()
    summary = summarise(checkpoint)
    for line in [json.dumps(summary, indent=2)] if as_json else summary_lines(summary):
        say(line)


def verify(source: CheckpointArgument) -> None:
    """Check every checksum. Exits 1 if anything is damaged."""
    from ductile.checkpoint.reader import Checkpoint

    try:
        checkpoint = Checkpoint(source)
        with byte_progress("Verifying") as progress:
            problems = checkpoint.verify(progress)
    except DamagedError as error:
        problems = [str(error)]
    for problem in problems:
        complain(problem)
    if problems:
        raise typer.Exit(1)
    shards = checkpoint.manifest.shards
    say(f"{checkpoint.folder} is whole: {size(sum(seal.size for seal in shards))} in {len(shards)} shard files")


def diff(first: CheckpointArgument, second: CheckpointArgument) -> None:
    """Compare two checkpoints byte by byte, whatever their layouts. Exits 1 if they differ."""
    from ductile.checkpoint.diff import diff

    with byte_progress("Comparing") as progress:
        differences = diff(first, second, progress)
    for difference in differences:
        say(f"{difference.key}: {difference.description}")
    say(f"Differences: {len(differences)}" if differences else "Same bits")
    raise typer.Exit(1 if differences else 0)
