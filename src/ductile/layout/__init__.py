"""Which rank holds which elements of a tensor. This package is pure arithmetic, and never communicates."""
