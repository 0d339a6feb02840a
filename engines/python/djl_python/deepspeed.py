"""Another of DJL's names for the built-in services."""

from djl_python.huggingface import HuggingFaceService as DeepSpeedService
from djl_python.huggingface import handle

__all__ = ["DeepSpeedService", "handle"]
