"""Samples to micro-batches per rank, and a micro-batch to its token layout. Pure functions."""
