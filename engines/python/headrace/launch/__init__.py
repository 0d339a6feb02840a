"""Turns a command's flags, the environment and config.properties into settings, and into the frontend's launch plan."""
