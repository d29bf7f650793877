"""The quantised weight formats."""
