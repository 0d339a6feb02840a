"""Tool calls and reasoning: how they go into a prompt, and how they are parsed from an answer."""
