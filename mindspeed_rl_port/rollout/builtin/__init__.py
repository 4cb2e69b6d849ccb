"""The built-in sampler."""
