"""The run folder and its checkpoints, as files."""
