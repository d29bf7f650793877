"""The recipe, the launch, the loop and its metrics."""
