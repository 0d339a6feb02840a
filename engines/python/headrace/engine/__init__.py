"""Turns tokenised requests into events, one step at a time."""
