"""Fetch the wheels that an offline GPU host lacks. `make gpu` puts them on its path, and installs nothing.

The host is taken to have torch, Triton, transformers, PEFT, Accelerate, pandas, pytest and Ductile's dependencies other
than pydantic and bitsandbytes. Name anything else that it lacks.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks import ROOT

WHEELS = ROOT / ".wheels"
LIMIT_MIB = 64
_WITH_DEPENDENCIES = ["pydantic>=2.10"]
# These depend on torch, Triton and others that must stay the host's own. The last three are for TRL.
_ALONE = ["liger-kernel", "trl", "datasets", "dill", "multiprocess"]
_GLIBC_MINORS = range(17, 29)


def unpack(folder: Path, wheels: Path = WHEELS) -> list[str]:
    """Unpack the wheels that were fetched for this Python, because native modules cannot be imported from a zip."""
    found = sorted((wheels / "{}.{}".format(*sys.version_info)).glob("*.whl"))
    for wheel in found:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    return [wheel.name for wheel in found]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.wheels", description=__doc__)
    parser.add_argument("extra", nargs="*", metavar="PACKAGE", help="also fetch this, without its dependencies")
    parser.add_argument("--python", default="3.12", help="the host's version of Python")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints on the host")
    asked = parser.parse_args(arguments)
    version = ".".join(asked.python.split(".")[:2])
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    with tempfile.TemporaryDirectory() as fetched:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", fetched]
        pip += [f"--python-version={version}", *(f"--platform={name}_{asked.machine}" for name in platforms)]
        for packages in (_WITH_DEPENDENCIES, ["--no-deps", *_ALONE, *asked.extra]):
            if subprocess.run([*pip, *packages]).returncode:
                print(
                    f"pip could not fetch the wheels for Python {version}, so {WHEELS} is as it was.", file=sys.stderr
                )
                return 1
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.copytree(fetched, WHEELS / version)
    (WHEELS / version).chmod(0o755)
    wheels, tree = _mib([*WHEELS.rglob("*.whl")]), _mib(_tree())
    print(f"{WHEELS} holds {wheels:.1f} MiB of wheels for Python {version}. With the tree that is {wheels + tree:.1f}.")
    if wheels + tree > LIMIT_MIB:
        print(f"That is over the limit of {LIMIT_MIB} MiB. Fetch fewer packages.", file=sys.stderr)
        return 1
    return 0


def _tree() -> list[Path]:
    """List the files that git does not ignore. Outside a clone the list is empty."""
    listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    return [
        ROOT / name for name in subprocess.run(listing, cwd=ROOT, capture_output=True, text=True).stdout.split("\0")
    ]


def _mib(paths: list[Path]) -> float:
    return sum(path.stat().st_size for path in paths if path.is_file()) / 2**20


if __name__ == "__main__":
    sys.exit(main())
