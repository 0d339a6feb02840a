"""Turns the images of a request into embeddings, with the model's own processor and vision tower."""
