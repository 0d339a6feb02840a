"""Brings what the user named to this machine: a model's directory, weights, adapters and requirements."""
