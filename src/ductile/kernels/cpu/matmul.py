"""A CPU's matmuls."""

from ductile.kernels.cpu.products import product

__all__ = ["product"]
