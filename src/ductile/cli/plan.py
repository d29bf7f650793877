"""The text output of `ductile plan`, and the parsers of its sizes and rates."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ductile.cli.display import size
from ductile.errors import InputError

_PARTS = ("state", "buffers", "activations", "process")
_DEGREES = ("replicas", "tensor", "context", "expert")
_RATE_FLAGS = {"within_hosts": "--within-rate", "between_hosts": "--between-rate", "copies": "--copy-rate"}


def parse_size(text: str, flag: str = "--memory") -> float:
    """Return the bytes in a size such as `80GB` or `24GiB`."""
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT])(i?)B?", text, re.IGNORECASE | re.ASCII)):
        raise InputError(f"{flag} must be a size with a unit, such as 80GB or 24GiB, not {text!r}")
    return float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2].upper()) + 1)


def parse_capacity(text: str | None, flag: str) -> float | None:
    if text is None:
        return None
    if (found := parse_size(text, flag)) < 1:
        raise InputError(f"{flag} must be above 0, not {text!r}")
    return found


def parse_rates(tflops: float | None, **texts: str | None) -> dict[str, float]:
    """Return the rates that were given, in FLOPs or bytes a second. A rate of bytes is a size, with or without `/s`."""
    if tflops is not None and not 1e-6 <= tflops <= 1e9:
        raise InputError(f"--tflops must be a positive number, such as 400, not {tflops}")
    rates = {"flops": tflops and tflops * 1e12}
    for name, text in texts.items():
        if text is None:
            continue
        # Networks are sold in bits, as 200Gb/s, 200gbps or just 200G. Only a capital B surely means bytes.
        if not (match := re.fullmatch(r"(.+B)(?i:/s|ps)?", text)):
            raise InputError(f"{_RATE_FLAGS[name]} is in bytes a second, such as 25GB/s for 200 Gb/s, not {text!r}")
        rates[name] = parse_capacity(match[1], _RATE_FLAGS[name])
    return {name: rate for name, rate in rates.items() if rate}


def plan_lines(plan: Mapping[str, Any]) -> Iterator[str]:
    own = plan["layout"]
    rows = {
        "job": f"{plan['parameters']:,} parameters in {plan['precision']} on {plan['ranks']} "
        f"{plan['device'].upper()} ranks, {plan['host_ranks']} a host",
        **({} if plan["objective"] == "causal" else {"objective": _objective(plan)}),
        "rows": f"{plan['max_length']:,} tokens"
        + (f" are assumed. Set data.max_length, which is auto, and {plan['assumed']}" if "assumed" in plan else ""),
        "layout": _keys(own),
        "memory": f"{size(own['memory'])} a rank at the peak. At their largest: "
        + ", ".join(f"{key} {size(own[key])}" for key in _PARTS if own[key]),
        **_host(plan),
        "auto": _auto(plan),
        "traffic": f"a rank receives {size(own['within_hosts'])} a step within its host, and "
        f"{size(own['between_hosts'])} from others"
        + (f". It copies {size(own['copies'])} to its GPU" if own["copies"] else ""),
        "step": f"an estimated {_seconds(own)}, if a rank achieves {_rates(plan)}",
        "checkpoint": f"{size(own['checkpoint'])}, and {size(own['pending'])} more inside a window",
    }
    if plan["microbatches"] * own["tensor"] * own["context"] < plan["ranks"]:
        rows["idle"] = f"a step's {plan['microbatches']} microbatches cannot use all ranks. Raise batch.step_rows"
    yield from (f"{label:<12}{text}" for label, text in rows.items())
    if plan.get("fitting"):
        yield from ("", *_table(plan["fitting"]))
    elif "fitting" in plan:
        smallest = plan["smallest"]
        host = f", and offloads {size(smallest['offloaded'])}" if smallest["offloaded"] else ""
        yield f"No layout fits. The smallest needs {size(smallest['memory'])} a rank{host}: {_keys(smallest)}"
        if larger := plan.get("fewest_ranks"):
            yield f"On {larger['ranks']:,} ranks this fits, in {size(larger['memory'])}: {_keys(larger)}"


def _table(rows: list[Mapping[str, Any]]) -> Iterator[str]:
    title = "Layouts that fit, by estimated step time"
    width = max(len(text) for text in (title, *map(_keys, rows)))
    yield title.ljust(width) + "".join(f"{name:>11}" for name in ("step", "memory", "offloaded", "within", "between"))
    for row in rows:
        sizes = (size(row[key]) for key in ("memory", "offloaded", "within_hosts", "between_hosts"))
        yield _keys(row).ljust(width) + "".join(f"{cell:>11}" for cell in (_seconds(row), *sizes))


def _host(plan: Mapping[str, Any]) -> dict[str, str]:
    own, ranks = plan["layout"], plan["host_ranks"]
    uses = {"offloaded": "is offloaded", "staging": "is copied for background saves"}
    parts = " and ".join(f"{size(own[key] * ranks)} {use}" for key, use in uses.items() if own[key])
    return {"host": f"{parts}, of a host's assumed {size(plan['host_capacity'])}"} if parts else {}


def _auto(plan: Mapping[str, Any]) -> str:
    auto, room = plan["auto"], f"the usable {size(plan['usable'])} of {size(plan['capacity'])}"
    if auto["fits"]:
        return f"{_levels(auto)} is the fastest setting that fits in {room}"
    return f"no setting fits in {room}. The nearest is {_levels(auto)}, with {size(auto['memory'])}"


def _rates(plan: Mapping[str, Any]) -> str:
    rates = plan["rates"]
    ways = {"within_hosts": "within its host", "between_hosts": "from others"}
    ways |= {} if plan["device"] == "cpu" else {"copies": "to its GPU"}
    return ", ".join([f"{rates['flops'] / 1e12:g} TFLOP/s", *(f"{rates[k] / 1e9:g} GB/s {v}" for k, v in ways.items())])


def _seconds(row: Mapping[str, Any]) -> str:
    return f"{row['seconds']:,.0f} s" if row["seconds"] >= 100 else f"{row['seconds']:.3g} s"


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
    return " ".join([*(f"layout.{key}={row[key]}" for key in _DEGREES), _levels(row)])


def _levels(row: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={str(row[key]).lower()}" for key in ("recompute", "offload", "keep_gathered") if key in row)
