"""The GPU back end, in Triton. No kernel is autotuned or adds floats atomically, so results are deterministic."""
