"""Saving the last finished step without collectives, after a rank has died or before torchrun kills the ranks."""
