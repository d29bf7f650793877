"""The text output of `ductile inspect`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ductile.cli.display import size
from ductile.layout.owners import describe_owners


def summary_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    rows = {"checkpoint": f"{summary['path']} (format {summary['format_version']})"}
    if summary["step"] is not None:
        rows["position"] = f"after step {summary['step']}, row {summary['row']}"
    if window := summary["window"]:
        rows["window"] = (
            f"{window['microbatches']} microbatches: {window['count']:,} targets of weight {window['weight']:g}, "
            f"{window['gradients']} gradients, loss scale {window['scale']:g}"
            if window["microbatches"]
            else "empty"
        )
    rows["layout"] = ", ".join(f"{key} {value}" for key, value in summary["layout"].items() if key != "owners")
    if owners := summary["layout"].get("owners"):
        rows["owners"] = describe_owners(owners)
    tensors: Counter[str] = Counter()
    values: Counter[str] = Counter()
    for parameter in summary["parameters"].values():
        tensors[parameter["role"] or "no optimizer"] += 1
        values[parameter["role"] or "no optimizer"] += parameter["values"]
    rows["roles"] = "; ".join(f"{role}: {count} tensors, {values[role]:,} values" for role, count in tensors.items())
    if summary["base"]:
        rows["base"] = f"{summary['base']}: only the adapters are saved"
    rows["sizes"] = ", ".join(f"{part} {size(nbytes)}" for part, nbytes in summary["bytes"].items() if nbytes)
    for label, text in rows.items():
        yield f"{label:<12}{text}"
