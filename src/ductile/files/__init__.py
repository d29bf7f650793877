"""Checked tensor files, and durable folders to keep them in."""
