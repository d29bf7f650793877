"""Kernel launches and host syncs of Ductile's trainer, beside those of transformers with FSDP2: `make launches`.

Both sides run on the simulated device as rank 0 of 8, so no GPU is needed. These are counts, and say nothing of speed.
"""
