"""Text on the way into the engine, and out of it."""
