"""The grouped matmuls that run all of a rank's experts in one kernel launch."""
