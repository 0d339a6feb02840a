"""Tensor parallelism: makes one worker out of several processes, one for each rank."""
