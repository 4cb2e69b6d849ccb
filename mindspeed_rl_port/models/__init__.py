"""Megatron's model, built for a family and filled with its weights."""
