"""A run's life: starting, resuming, saving, stopping and restarting."""
