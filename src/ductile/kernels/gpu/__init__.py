"""Kernels in Triton. None is autotuned or adds floats atomically, so each result is the same on every run."""
