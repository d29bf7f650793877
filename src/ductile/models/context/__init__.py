"""Running a transformers model on a context rank's slice of the tokens."""
