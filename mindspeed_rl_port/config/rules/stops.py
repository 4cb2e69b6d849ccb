"""Checks of sampling_config.stop and stop_token_ids."""

import re
from collections.abc import Iterator

from mindspeed_rl_port.config.rules.base import Violation, Violations
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families.shape import Shape


def stop_tokens_exist(config: Config, shape: Shape) -> Violations:
    largest = max(config.generate.sampling_config.stop_token_ids, default=0)
    if config.on_policy and 0 < shape.vocabulary <= largest:
        fix = (
            f"give ids below {shape.vocabulary}, or the token's text in generate_config.sampling_config.stop"
        )
        yield Violation(
            ["stop_token_ids"], f"The model has no token {largest}, so it would never stop there", fix
        )


def stop_warnings(config: Config) -> Iterator[str]:
    for string in config.generate.sampling_config.stop:
        if re.search(r"\\n(?![a-z])", string):  # \neq and \newline are LaTeX
            yield (
                f"The stop string {string} has a backslash and an n, and no line break. "
                "YAML reads \\n as a line break only inside double quotes."
            )
