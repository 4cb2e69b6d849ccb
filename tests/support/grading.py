"""A grader without a run around it."""

from mindspeed_rl_port.config.schema.rl import RewardSettings
from mindspeed_rl_port.rewards.forms import Answer
from mindspeed_rl_port.rewards.grader import Grader


def grader_of(names, has_reward_model=False, **keys):
    """Each key is one of rl_config's, without its `verifier_`."""
    keys = {"function": names, "weight": [1.0] * len(names), **keys}
    settings = RewardSettings(**{f"verifier_{key}": value for key, value in keys.items()})
    return Grader(settings, {}, has_reward_model)


def graded(names, responses, label="", row=None, **keys):
    with grader_of(names, **keys) as grader:
        return grader.grades(grader.submit([Answer(response, label, row or {}) for response in responses]))


def rewards(grades):
    return [grade.reward for grade in grades]


def scores(grades, name):
    return [grade.outcomes[name].score for grade in grades]
