"""Kernels that Numba compiles for the host CPU at first use.

For the matmul, read `formats` (packed layouts), `tile` (microkernel) and `linear` (cache blocking) in that order.
"""
