"""Running a transformers model's layers through our kernels."""
