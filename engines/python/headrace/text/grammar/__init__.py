"""Writes what an answer may be, from its constraint and its tools, as a grammar for llguidance."""
