"""The CPU back end: calls into C kernels for AVX-512 bf16, and faster torch code for other CPUs."""
