"""A built-in model with a real divergence."""
