"""Speed and memory beside the peers. `python -m benchmarks` measures them and writes docs/performance.md.

A benchmark is a module with `measure() -> dict`, which gives JSON data, and `section(result) -> str`, which gives
markdown. If `measure` takes `quick`, it has a tiny form. If the module has `faults(result)`, that lists the reasons why
a result is no fair comparison.
"""

# In the page's order, with the minutes to expect on 2 cores. `plan` reads the results of the training jobs.
MINUTES = {
    "dense": 8.1,
    "fp32": 7.0,
    "muon": 2.4,
    "moe": 4.7,
    "lora": 8.2,
    "profile": 2.3,
    "growth": 1.0,
    "startup": 0.1,
    "checkpoint": 1.4,
    "preemption": 1.3,
    "reshard": 0.8,
    "data": 0.8,
    "mhc": 1.0,
    "plan": 0.4,
}
# Without bf16 instructions these would take hours, and time only torch's fallback.
IN_BF16 = "dense", "muon", "moe", "lora", "mhc"
