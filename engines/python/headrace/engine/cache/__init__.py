"""Decides, with integers alone, which blocks of the backend's cache hold what. The prefix cache is here too."""
