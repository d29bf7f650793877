"""Kernels in C for CPUs with AVX-512 bf16, and the calls into them. Each has a plain torch form that runs elsewhere."""
