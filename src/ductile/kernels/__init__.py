"""Operations on tensors that have kernels.

Each module here holds the plain torch form of its operations, and is all that callers import. The module of the same
name in `cpu/` or `gpu/` holds the kernels that stand in for them on that device, and the one in `trials/` says how a
GPU's kernels must prove themselves first.
"""
