"""Stand-ins for accelerators, vendors' libraries and real models. They are not installed."""
