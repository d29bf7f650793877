"""Tensor parallelism: the ranks that share a microbatch each compute a slice of its wide layers."""
