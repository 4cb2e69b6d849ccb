"""Changes to other libraries that hold on every device, each with its reason."""
