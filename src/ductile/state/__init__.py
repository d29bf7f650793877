"""Records of training state and their migrations. Nothing here communicates."""
