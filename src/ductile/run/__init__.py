"""The run folder: its lock and logs, and the rules for resuming a run."""
