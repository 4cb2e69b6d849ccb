"""Runs a config in this process. The commands call it, and the Python API starts it as a child process."""

import shlex
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mindspeed_rl_port.child import parent_connection
from mindspeed_rl_port.config.from_python import WrittenConfig
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.rules.validate import notices, validate
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.user_code import Portable, given_functions
from mindspeed_rl_port.devices.environment import prepare_environment
from mindspeed_rl_port.errors import RunError, Stopped, UserError
from mindspeed_rl_port.run.devices_needed import require_device
from mindspeed_rl_port.run.stopping import how_to_resume
from mindspeed_rl_port.storage.files import read_objects
from mindspeed_rl_port.storage.ownership import exported_iteration
from mindspeed_rl_port.tracking.display import BestEffortStream, printable


def introduce(config: Config) -> None:
    lines = [f"Config: {config.source or 'a mapping'}", *(f"Note: {line}" for line in notices(config))]
    if sys.stdout:
        BestEffortStream(sys.stdout).write(printable("\n".join(lines)) + "\n")


def run(action: str, config: Config) -> Any:
    """`action` is "train" or "evaluate"."""
    config = config.replace(trains=action == "train")
    validate(config, require_inputs=True)
    prepare_environment(config, config.run.device)  # this process may become a rank
    require_device(config)
    # These import torch, which takes seconds that a refused config should not cost.
    from mindspeed_rl_port.cluster import torchrun
    from mindspeed_rl_port.cluster.launch import open_cluster
    from mindspeed_rl_port.loops import launch
    from mindspeed_rl_port.run.quiet import quiet_libraries

    quiet_libraries()
    if torchrun.is_follower():
        return torchrun.serve()
    try:
        with open_cluster(config.run.device) as cluster:
            return getattr(launch, action)(config, cluster)
    except Stopped as stop:
        if config.trains:
            export = shlex.join(["msrl", "export", config.run.save, "OUT"])
            stop.args = (f"{stop} {how_to_resume(config)}\nTo use its last checkpoint as a model: {export}",)
        raise


def _answer(action: str, source: str | WrittenConfig, overrides: Sequence[str]) -> Any:
    if isinstance(source, str):
        config = load_config(source, overrides=overrides)
    else:
        given_functions.update(source.functions)
        config = load_config(str(source.file), Path.cwd(), overrides)
        rl = {"policy_loss": Portable(config.rl.policy_loss)}  # ranks call it
        config = config.replace(rl=rl, references={**config.references, **source.references}, source="")
    introduce(config)
    result = run(action, config)
    if action != "train":
        return {name: float(value) for name, value in result.items()}
    folder = Path(config.run.save).expanduser().absolute()
    exported = exported_iteration(folder)
    model = folder / "hf" if exported is not None and exported >= config.run.train_iters else None
    adapter = folder / "adapter" if model and config.actor.has_adapters else None
    return folder, model, list(read_objects(folder / "metrics.jsonl")), adapter


def _serve() -> None:
    """Replies to one call of the API, with its result or with the exception to raise."""
    connection = parent_connection()
    try:
        outcome = _answer(*connection.recv())
    except (UserError, RunError) as error:
        # A subclass would have the caller import its module, and with that torch.
        outcome = (UserError if isinstance(error, UserError) else RunError)(printable(str(error)))
    except Stopped as stop:
        BestEffortStream(sys.stderr).write(f"{stop}\n")
        outcome = KeyboardInterrupt() if stop.exit_status == 128 + signal.SIGINT else RunError(str(stop))
    except KeyboardInterrupt as interrupt:
        outcome = interrupt
    except Exception:
        outcome = RunError(printable(f"The controller failed:\n{traceback.format_exc()}"))
    connection.send(outcome)


if __name__ == "__main__":
    _serve()
