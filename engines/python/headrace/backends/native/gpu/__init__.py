"""Runs a model on Triton kernels, under CUDA graphs. It imports no Numba."""
