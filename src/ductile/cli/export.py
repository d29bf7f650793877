"""`ductile export`."""

from pathlib import Path
from typing import Any

from ductile.cli.display import byte_progress, say
from ductile.errors import InputError
from ductile.files.dtypes import PRECISIONS
from ductile.files.location import locate
from ductile.launch.worker import quieten_libraries
from ductile.models.export.upload import Upload
from ductile.models.export.write import export
from ductile.run.best import best_checkpoint


def export_run(
    source: str, destination: str, dtype: str, *, best: bool, to_hub: str | None, public: bool, **options: Any
) -> None:
    if public and to_hub is None:
        raise InputError("--public is for the repository that --to-hub creates")
    if to_hub is not None and not isinstance(locate(destination), Path):
        raise InputError(f"--to-hub uploads from a local folder, and {destination} is none")
    quieten_libraries()
    chosen = best_checkpoint(source) if best else source
    upload = None if to_hub is None else Upload(to_hub, public=public)
    with byte_progress("Exporting") as progress:
        folder = export(chosen, destination, PRECISIONS[dtype], progress=progress, **options)
    say(f"Exported {chosen} to {folder}" if best else f"Exported to {folder}")
    if upload and isinstance(folder, Path):
        say(upload.send(folder))
