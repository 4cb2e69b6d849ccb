"""The typed config of a run. Fields carry the YAML keys' names."""
