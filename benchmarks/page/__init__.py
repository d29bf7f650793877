"""The code that writes docs/performance.md and its plot from the stored results."""
