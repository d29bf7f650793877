"""Adding up the replicas' gradients at the end of a window."""
