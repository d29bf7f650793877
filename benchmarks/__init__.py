"""Speed and memory beside the peers. `python -m benchmarks` measures them and writes docs/performance.md.

A benchmark is a module with `measure() -> dict`, which gives JSON data, and `section(result) -> str`, which gives
markdown. If `measure` takes `quick`, it has a tiny form. If the module has `faults(result)`, that lists the reasons why
a result is no fair comparison.
"""

# In the page's order, with the minutes to expect on 2 cores. `plan` reads the results of the training jobs.
MINUTES = {
    "dense": 6.5,
    "fp32": 12.0,
    "muon": 1.5,
    "moe": 5.0,
    "lora": 9.3,
    "profile": 8.1,
    "growth": 3.6,
    "startup": 0.3,
    "checkpoint": 1.4,
    "preemption": 3.3,
    "reshard": 0.8,
    "data": 0.8,
    "mhc": 1.0,
    "plan": 0.5,
}
# Without bf16 instructions these would take hours, and time only torch's fallback.
IN_BF16 = "dense", "muon", "moe", "lora", "mhc"
