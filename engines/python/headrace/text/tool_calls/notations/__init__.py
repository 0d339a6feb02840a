"""The notations in which forms write a tool call's arguments."""
