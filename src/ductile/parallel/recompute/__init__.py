"""Activation checkpointing: dropping what a unit saves for backward, and computing it again."""
