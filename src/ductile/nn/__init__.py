"""Single-process layers and numerics."""
