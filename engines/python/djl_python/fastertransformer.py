"""Another of DJL's names for the built-in services."""

from djl_python.huggingface import HuggingFaceService as FasterTransformerService
from djl_python.huggingface import handle

__all__ = ["FasterTransformerService", "handle"]
