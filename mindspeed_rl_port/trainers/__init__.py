"""The on-policy loop and the offline loop."""
