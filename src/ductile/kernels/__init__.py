"""Tensor operations that have custom kernels.

Each module here defines its operations in plain PyTorch (their "plain form"), and callers import only these modules.
The module of the same name in `cpu/` or `gpu/` holds the kernels that replace them on that device. The one in `trials/`
holds the self-tests that a GPU kernel must pass at start-up before it is used.
"""
