"""Rules about a run's data sets."""

from mindspeed_rl_port.config.rules.base import Violation, Violations, rules_in
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.user_code import GIVEN, GONE


def _data_sets(config: Config) -> dict[str, tuple[str, ...]]:
    return {"data_path": config.data.train_paths, "valid_data_path": config.data.valid_paths}


def rows_at_hand(config: Config) -> Violations:
    for key, paths in _data_sets(config).items():
        if any(path.startswith(GIVEN) for path in paths):
            fix = f"run that script again, or set megatron_training.{key} to a file of those rows"
            yield Violation([key], f"This list or data set {GONE}", fix)


def data_sets_differ(config: Config) -> Violations:
    for key, paths in _data_sets(config).items():
        if repeated := [path for path in paths if paths.count(path) > 1 and not path.startswith(GIVEN)]:
            fix = "list it once" + (", and give it a larger share in data_weights" * (key == "data_path"))
            yield Violation([key], f"{repeated[0]} is listed twice", fix)


def data_weights(config: Config) -> Violations:
    weights, count = config.data.data_weights, len(config.data.train_paths)
    if weights and count and len(weights) != count:
        problem = f"There are {len(weights)} weight(s) for {count} data set(s)"
        fix = "give megatron_training.data_weights one number for each entry of data_path, or remove it"
        yield Violation(["data_path", "data_weights"], problem, fix)
    elif weights and not any(weights):
        yield Violation(["data_weights"], "No data set has a share", "set at least one weight above 0")


DATA_RULES = rules_in(globals(), Config)
