"""What a run needs of its devices and hosts, from the config alone."""
