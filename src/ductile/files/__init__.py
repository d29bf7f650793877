"""Checksummed safetensors files, and atomic, durable writes to disks and object stores."""
