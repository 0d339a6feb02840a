"""Turns text into the engine's requests, and the engine's tokens back into text."""
