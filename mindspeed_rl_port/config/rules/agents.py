"""Rules about agents and their tools."""

from mindspeed_rl_port.config.rules.base import Violation, Violations, rules_in
from mindspeed_rl_port.config.schema.agents import SWITCHES
from mindspeed_rl_port.config.schema.config import Config


def one_agent(config: Config) -> Violations:
    if config.rl.agent and config.rl.uses_tools:
        keys = [key for key in SWITCHES if getattr(config.rl, key)]
        fix = f"remove rl_config.agent or rl_config.{keys[1]}. An agent passes its own tools to policy()"
        yield Violation(keys, "An agent takes the place of the tool loop, so these tools would not run", fix)


def tools_named(config: Config) -> Violations:
    rl = config.rl
    if rl.multi_turn_enable and not (rl.tool_config_path or rl.tools or rl.environment):
        fix = "name them in rl_config.tool_config_path or rl_config.tools, or set multi_turn_enable=false"
        yield Violation(["multi_turn_enable", "tool_config_path"], "There are no tools to call", fix)


def room_for_a_turn(config: Config) -> Violations:
    max_tokens = config.generate.sampling_config.max_tokens
    if config.max_response_tokens < max_tokens:
        problem = "A whole episode may have fewer tokens than one of its turns"
        fix = f"set rl_config.max_total_response_length to {max_tokens} or more"
        yield Violation(["max_total_response_length", "max_tokens"], problem, fix)


def turns_end(config: Config) -> Violations:
    if config.rl.has_agent and config.generate.sampling_config.ignore_eos:
        key = "generate_config.sampling_config.ignore_eos"
        problem = "The model could not end its turn, so no call would ever run"
        yield Violation([{key: True}], problem, f"set {key}=false")


AGENT_RULES = rules_in(globals(), Config)
