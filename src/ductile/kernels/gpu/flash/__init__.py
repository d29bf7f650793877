"""Flash attention: our Triton kernels, and the libraries that can replace them."""
