"""Attention over a token layout: block merging, ring, Ulysses and windows. Free of any device."""
