"""Compare a layout with plain transformers."""
