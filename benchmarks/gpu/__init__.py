"""Measures the GPU path beside `transformers`. It needs only PyTorch, Triton and that library: no network, no Java."""
