"""The kernels on CPUs, in numba."""
