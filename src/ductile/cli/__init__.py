"""Arguments, progress, tables and messages."""
