"""Advantages and losses. Pure functions that know nothing of parallelism."""
