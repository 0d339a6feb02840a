"""Reads a GGUF file as if it were the checkpoint that llama.cpp's converter made it from."""
