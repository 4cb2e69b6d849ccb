"""The keys that decide a run's maths: all those that the schema does not mark otherwise."""

from collections.abc import Iterator

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import ON_POLICY_KEYS
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.config.schema.section import Key


def maths_keys(config: Config) -> Iterator[Key]:
    exempt = ["neutral", "by content", *(["if offline"] if config.on_policy else [])]
    frozen = [role.section for role in ROLES.values() if not role.trained]
    for key in config.file_keys():
        section, name = key.path[:2]
        if any(mark in exempt for mark in key.marks) or (section in frozen and "if trained" in key.marks):
            continue
        is_on_policy = section == "generate_config" or (section == "rl_config" and name in ON_POLICY_KEYS)
        if config.on_policy or not is_on_policy:
            yield key
