"""A simulated accelerator, for development. It is not installed with the package."""
