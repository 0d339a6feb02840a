"""Kernels that Numba compiles for the host CPU at first use."""
