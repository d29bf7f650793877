"""Sharding a module over the ranks, and accumulating its gradients in a window."""
