"""Reads a model's files: weights in any stored format, configs, tokenizers and LoRA adapters."""
