"""The 4-bit weight formats."""
