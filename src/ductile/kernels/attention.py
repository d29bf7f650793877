"""Causal attention."""

from ductile.kernels.cpu.sdpa import unwatched, with_fast_attention

__all__ = ["unwatched", "with_fast_attention"]
