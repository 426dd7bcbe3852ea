"""Deep Embedding Forest."""
