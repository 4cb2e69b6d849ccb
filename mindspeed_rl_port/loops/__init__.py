"""The algorithms' loops, and evaluation."""
