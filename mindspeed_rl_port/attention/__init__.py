"""Attention over a token layout: block merging, ring and Ulysses. Free of any device."""
