"""Turns requests in token ids into events, a step at a time."""
