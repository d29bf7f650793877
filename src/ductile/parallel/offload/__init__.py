"""Keeping a GPU rank's state in host memory.

Keeps the bits: the host only stores. Every number is computed on the GPU, by the kernels that run without offload, on
copies that travel there and back.

| Module | Job |
|---|---|
| `link` | asynchronous copies in both directions, and their order |
| `streaming` | running kernels on host tensors, a batch at a time |
| `weights` | a bucket's pieces |
| `sums` | a window's sums |
| `gradients` | a finished window |
"""
