"""From files to numbered microbatches."""
