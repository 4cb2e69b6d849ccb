"""The `msrl` commands."""
