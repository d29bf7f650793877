"""Settling `recompute: auto` and `offload: auto`, from the job's sizes and the memory that its ranks have."""
