"""Speed and memory beside the peers. `python -m benchmarks` measures them and writes docs/performance.md.

A benchmark is a module with `measure() -> dict`, which gives JSON data, and `section(result) -> str`, which gives
markdown. If `measure` takes `quick`, it has a tiny form. If the module has `faults(result)`, that lists the reasons why
a result is no fair comparison.
"""

# In the page's order, with the minutes to expect on 2 cores. `plan` reads the results of the first four.
MINUTES = {
    "dense": 5.2,
    "muon": 1.8,
    "moe": 3.8,
    "lora": 6.9,
    "profile": 2.3,
    "growth": 1.0,
    "startup": 0.1,
    "checkpoint": 2.0,
    "preemption": 2.0,
    "reshard": 0.8,
    "data": 0.8,
    "mhc": 0.3,
    "plan": 0.4,
}
