"""Rows that count as one example each: preference pairs, and labelled texts."""
