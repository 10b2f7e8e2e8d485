"""The thread pool that runs compiled kernels."""
