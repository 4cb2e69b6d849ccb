"""The environment variables that `rl_config.runtime_env_path` and `hccl_buffersize` give every rank."""

import functools
import re
from pathlib import Path
from typing import Any

from mindspeed_rl_port.config.files import read_mapping
from mindspeed_rl_port.config.references import expand_variables
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.errors import UserError, show

# These follow from the config, the placement or the installed packages. A stale value breaks the run.
_DERIVED = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(CUDA|ASCEND_RT)_VISIBLE_DEVICES|PYTHONPATH"
    r"|VLLM_(VERSION|DP_\w+|USE_V1|ENABLE_V1_MULTIPROCESSING|NO_USAGE_STATS|HOST_IP|ASCEND_ENABLE_NZ)"
)


def runtime_environment(config: Config) -> tuple[dict[str, str], list[str]]:
    """The variables to set, and a notice about those that are left out."""
    named = config.rl.runtime_env_path
    from_keys = {"HCCL_BUFFSIZE": str(config.rl.hccl_buffersize)} if config.rl.hccl_buffersize else {}
    file, place = Path(named).expanduser(), f"rl_config.runtime_env_path={named}"
    if not file.is_file():
        if named == RLConfig.model_fields["runtime_env_path"].default:
            return from_keys, []
        raise UserError(f"{place} is not a file. Give a YAML file with `env_vars`, or remove the key.")
    fields = _read(file.absolute(), file.stat().st_mtime_ns)
    given = fields.get("env_vars") or {}
    if fields.keys() - {"env_vars"} or not isinstance(given, dict):
        raise UserError(f"{place} should hold only `env_vars:`, with `NAME: value` lines below it.")
    for name, value in given.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name)) or isinstance(value, dict | list):
            raise UserError(f"{place}: env_vars.{name} should be a variable's name with one value.")
    stated = {name: expand_variables(show(value), file) for name, value in given.items() if value is not None}
    derived = sorted(filter(_DERIVED.fullmatch, stated))
    notices = [f"Left out of {named}, since the run derives them: {', '.join(derived)}."] if derived else []
    return {name: value for name, value in stated.items() if name not in derived} | from_keys, notices


@functools.lru_cache(maxsize=1)  # the planner asks for every estimate
def _read(file: Path, modified: int) -> dict[str, Any]:
    return read_mapping(file)
