"""What the cases share: jobs, processes, the comparison of sides, and stored results."""
