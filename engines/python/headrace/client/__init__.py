"""A client and load generator for any server that speaks OpenAI's API."""
