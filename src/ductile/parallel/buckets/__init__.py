"""Buckets: parameters that are all-gathered in one collective, and exchange their gradients in another."""
