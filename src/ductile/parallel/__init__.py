"""Sharded units and the accumulation window."""
