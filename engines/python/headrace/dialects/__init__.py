"""Translates a client's bytes into a request, and its events back into bytes. No I/O, clock or randomness."""
