"""The run folder: its logs, and what a resume needs to know of the run so far."""
