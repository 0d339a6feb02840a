"""Any causal model that `transformers` knows, run by its own code."""
