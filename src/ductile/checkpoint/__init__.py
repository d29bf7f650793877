"""Checkpoints: the manifest, and writing, reading, checking and resharding."""
