"""All-reducing the replicas' gradients at the end of a window."""
