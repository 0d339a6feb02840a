"""Proposes draft tokens, which the engine verifies."""
