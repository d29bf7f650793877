"""The short table that `make gpu` prints last."""

from collections.abc import Iterator
from typing import Any

from benchmarks.gpu import verdict
from benchmarks.page.markdown import pair

_MOST_FAULTS, _WIDTH = 6, 200


def text(records: list[dict[str, Any]]) -> str:
    host = records[0]["host"]
    versions = ", ".join(f"{name} {host['versions'].get(name)}" for name in ("torch", "triton", "transformers"))
    where = "A rehearsal on the CPU, so no figure means anything" if records[0]["rehearsal"] else host["processor"]
    lines = ["", f"{where}; {versions}"]
    for record in records:
        faults, result = record["faults"], record["result"]
        lines.append(f"{record['part']:<8} {'FAILED' if faults else 'ok':<6} {record['seconds']:>4} s")
        details = (
            _sides(result, host) if "sides" in result else _profiles(result) if "jobs" in result else _checks(result)
        )
        more = [f"and {len(faults) - _MOST_FAULTS} more faults"] * (len(faults) > _MOST_FAULTS)
        told = ["! " + " ".join(fault.split()) for fault in faults[:_MOST_FAULTS]]
        lines += [f"  {line[:_WIDTH]}" for line in (*details, *told, *more)]
    return "\n".join(lines)


def _checks(result: dict[str, Any]) -> Iterator[str]:
    for name, check in result.items():
        counts = [f"{number} {outcome}" for outcome, number in check.get("counts", {}).items()]
        yield f"{name}: {', '.join(counts + [check['fault']] * bool(check['fault'])) or 'passed'}"


def _sides(result: dict[str, Any], host: dict[str, Any]) -> Iterator[str]:
    yield "tokens/s   MFU  peak GB  loss"
    for side in result["sides"]:
        if found := verdict.figures(side, result, host):
            mfu = f"{found['mfu']:.0%}" if found["mfu"] else ""
            figures = f"{found['tokens_a_second']:>8,.0f} {mfu:>5} {found['peak_memory_mb'] / 1000:>8.1f}"
            yield f"{figures}  {found['first_loss']:>6.3f} to {found['last_loss']:>6.3f}  {side['name']}"
        else:
            yield f"{'':>43}{side['name']}: {side['fault']}"
    for judged in verdict.judge(result):
        met = f"MISSED ({', '.join(judged.misses)})" if judged.misses else "met"
        ratios = pair(judged.speed, judged.memory).replace("**", "")
        yield f"target {judged.target:g}x {met}: speed and memory are {ratios} of {judged.other}"


def _profiles(result: dict[str, Any]) -> Iterator[str]:
    for line in result["operations"]["found"]:
        times = [f"{way} {taken:.3f}" for way, taken in line["ms"].items()]
        yield f"{line['operation']}, ms: {', '.join(times + [f'{way} failed' for way in line['faults']])}"
    for name, job in result["jobs"].items():
        if "kernels" in job:
            slowest = ", ".join(f"{kernel['name'][:32]} {kernel['share']:.0%}" for kernel in job["kernels"][:3])
            yield f"{name}: {job['step_ms']:.0f} ms a step, {job['idle_share']:.0%} idle; {slowest}"
