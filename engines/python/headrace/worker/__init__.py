"""The process that the frontend starts for a model."""
