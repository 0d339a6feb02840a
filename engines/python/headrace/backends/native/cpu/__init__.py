"""Runs a model as one program of CPU kernels. It imports no PyTorch."""
