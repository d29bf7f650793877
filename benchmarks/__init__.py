"""Ductile's speed and memory beside other libraries. `python -m benchmarks` measures and writes docs/performance.md.

A *case* is one benchmark, a *peer* is another library that does the same work, and a *side* is Ductile or a peer with
one choice of settings.

    cases/     one module for each benchmark
    peers/     one program for each peer
    harness/   what the cases share
    page/      the performance page and its plot
    gpu/       `make gpu`
    results/   the stored results, which the page is generated from

To add a training benchmark, write one module like `cases/training/lora.py`, and one like `peers/zero3.py` for a new
peer. The command and the page find the case by themselves.
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]
