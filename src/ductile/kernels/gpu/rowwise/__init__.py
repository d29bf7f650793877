"""Kernels that work on each token separately, between the matmuls of a layer."""
