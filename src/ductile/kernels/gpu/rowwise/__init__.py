"""Kernels that work on each token apart, between the matmuls of a layer."""
