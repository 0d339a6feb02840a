"""Headrace's own model runner, on its CPU or Triton kernels."""
