"""Flash attention: our Triton kernels, and the libraries that may stand in for them."""
