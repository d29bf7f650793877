"""The text output of `ductile plan`, and the parser of its `--memory`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ductile.cli.display import size
from ductile.errors import InputError

_PARTS = ("state", "buffers", "activations", "process")
_TRAFFIC = ("within_hosts", "between_hosts")


def parse_size(text: str, flag: str = "--memory") -> float:
    """Return the bytes in a size such as `80GB` or `24GiB`."""
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT])(i?)B?", text, re.IGNORECASE | re.ASCII)):
        raise InputError(f"{flag} must be a size with a unit, such as 80GB or 24GiB, not {text!r}")
    return float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2].upper()) + 1)


def plan_lines(plan: Mapping[str, Any]) -> Iterator[str]:
    own = plan["layout"]
    rows = {
        "job": f"{plan['parameters']:,} parameters in {plan['precision']} on {plan['ranks']} "
        f"{plan['device'].upper()} ranks, {plan['host_ranks']} a host",
        **({} if plan["objective"] == "causal" else {"objective": _objective(plan)}),
        "rows": f"{plan['max_length']:,} tokens"
        + (f" are assumed. Set data.max_length, which is auto, and {plan['assumed']}" if "assumed" in plan else ""),
        "layout": _keys(own),
        "memory": f"{size(own['memory'])} a rank: "
        + ", ".join(f"{key} {size(own[key])}" for key in _PARTS if own[key]),
        "traffic": f"a rank receives {size(own['within_hosts'])} a step within its host, and "
        f"{size(own['between_hosts'])} from others",
        "checkpoint": f"{size(own['checkpoint'])}, and {size(own['pending'])} more inside a window",
    }
    if plan["microbatches"] * own["tensor"] < plan["ranks"]:
        rows["idle"] = f"a step's {plan['microbatches']} microbatches cannot use all ranks. Raise batch.step_rows"
    yield from (f"{label:<12}{text}" for label, text in rows.items())
    if plan.get("fitting"):
        yield ""
        yield f"{'Layouts that fit, least traffic between hosts first':<72}{'memory':>11}{'within':>11}{'between':>11}"
        for row in plan["fitting"]:
            yield f"{_keys(row):<72}" + "".join(f"{size(row[key]):>11}" for key in ("memory", *_TRAFFIC))
    elif "fitting" in plan:
        yield f"No layout fits. The smallest needs {size(plan['smallest']['memory'])}: {_keys(plan['smallest'])}"


def _objective(plan: Mapping[str, Any]) -> str:
    parts = [f"{plan['objective']}, with {plan['microbatch_tokens']:,} tokens a microbatch"]
    if (frozen := plan.get("frozen")) and frozen["parameters"]:
        weights = f"{frozen['parameters']:,} parameters in {size(frozen['bytes'])}"
        parts.append(f"a frozen {frozen['model']} is sharded too, of {weights}")
    elif frozen:
        parts.append("the reference is the model with its adapters off, so there is no second copy")
    return "; ".join(parts)


def _keys(row: Mapping[str, Any]) -> str:
    """Return the layout as overrides that can be passed to `ductile train`."""
    layout = " ".join(f"layout.{key}={row[key]}" for key in ("replicas", "tensor", "expert"))
    return f"{layout} recompute={str(row['recompute']).lower()}"
