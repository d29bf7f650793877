"""The `ductile` command: its arguments and everything that it prints."""
