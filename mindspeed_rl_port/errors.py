"""Errors that the command line shows without a traceback."""


class UserError(Exception):
    """A mistake in a config, a file or a command. The message gives its place and a fix."""


class RunError(Exception):
    """A run that started and cannot go on. The message gives the cause."""
