"""The arithmetic of pieces."""
