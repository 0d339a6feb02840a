"""The disk cache, and the identity of the model files that its entries are made from."""
