"""The table and the wording that the sections of all training cases share."""

from typing import Any

from benchmarks.harness import compare
from benchmarks.page.markdown import digits, table


def label_of(side: compare.Side) -> str:
    return side["name"].replace(", kept", ", kept gathered")


def sides_table(result: dict[str, Any]) -> str:
    whole_step, rows = result["clock"] == "seconds", []
    tokens = result["sides"][0]["steps"][0]["tokens"]

    def speed(seconds: float) -> str:
        return digits(tokens / seconds if whole_step else seconds)

    for side in result["sides"]:
        times, steps = compare.timed(side, result["clock"]), side["steps"]
        spread = f"{max(times) / min(times) - 1:.0%} over {len(times)}"
        share, memory = f"{compare.share_of_limit(result, side):.0%}", f"{steps[-1]['peak_memory_mb']:,.0f}"
        losses = ", ".join(f"{step['loss']:.3f}" for step in steps)
        rows.append([label_of(side), speed(min(times)), spread, share, memory, losses])
    rows.append(["the matmul limit", speed(result["limit_seconds"]), "", "", "", ""])
    first = "Tokens/s" if whole_step else "Seconds"
    return table(["", first, "Spread", "Share of the limit", "Peak MB per rank", "Loss by step"], rows)


def batch_of(result: dict[str, Any]) -> str:
    return "{step_rows} rows of {length} tokens per step".format(**result["work"])
