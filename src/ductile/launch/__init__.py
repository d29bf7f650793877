"""Starting, watching and restarting the ranks of a job."""
