"""GGUF files, through llama.cpp's batch API."""
