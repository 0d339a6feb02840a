"""The disk cache, and the identity of the files that it is made from."""
