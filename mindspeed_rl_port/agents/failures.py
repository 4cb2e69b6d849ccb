"""The ways in which an episode can end early."""

from mindspeed_rl_port.errors import UserError


class EpisodeError(Exception):
    """A failure that the model did not cause, such as a service's outage. Its episode is never trained on."""


class ContextFullError(UserError):
    """There is no room for another turn. The episode is scored as it stands, and counts as cut off."""


class EpisodeOverError(Exception):
    """Something called the policy of an episode that has ended."""
