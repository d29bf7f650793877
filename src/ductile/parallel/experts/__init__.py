"""Expert parallelism: sending tokens to their experts' owners, and running them there."""
