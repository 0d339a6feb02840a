"""Decides how a model will run, before it loads: task, backend, devices, workers and memory."""
