"""The entry point of `msrl` and of the cli/train_*.py scripts."""

import argparse
import importlib
import os
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from typing import TextIO, cast

from mindspeed_rl_port import __version__, controller
from mindspeed_rl_port.commands import COMMANDS, TOOLS, check, parser_of, plan
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.resolve import torchrun_world_size
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.config.unknown_keys import advice
from mindspeed_rl_port.devices.environment import prepare_environment
from mindspeed_rl_port.errors import RunError, Stopped, UserError, is_disk_full, write_failure
from mindspeed_rl_port.tracking.display import BestEffortStream, PlainStream, printable

RANK_0_HEAD_START_SECONDS = 10


def main(argv: Sequence[str] | None = None, algorithm: str | None = None) -> int:
    """Run a command and return its exit status. With `algorithm`, the command is to train it."""
    arguments = ["train"] if algorithm else []
    arguments += sys.argv[1:] if argv is None else argv
    sys.excepthook = lambda kind, error, trace: _tell("".join(traceback.format_exception(error)))
    # A run's display needs the terminal for its progress bar, and escapes what it shows.
    is_plain = sys.stdout and arguments[:1] not in (["train"], ["eval"])
    try:
        with redirect_stdout(cast(TextIO, PlainStream(sys.stdout))) if is_plain else nullcontext():
            return _run(_parse_command(arguments[:1]), arguments[1:], algorithm)
    except (UserError, RunError) as error:
        _report(str(error))
        return 2 if isinstance(error, UserError) else 1
    except Exception as error:
        if not is_disk_full(error):
            raise
        _report(f"Cannot write: {write_failure(error)}. Free some space, and run the command again.")
        return 1
    except Stopped as stop:
        _tell(f"{stop}\n")
        return stop.exit_status
    except KeyboardInterrupt:
        if _is_rank_0():
            _tell("Interrupted.\n")
        return 130


def _parse_options(command: str, arguments: list[str], algorithm: str | None) -> argparse.Namespace:
    parser = parser_of(command)
    if algorithm:
        parser.prog, parser.description = os.path.basename(sys.argv[0]), f"Train with {algorithm.upper()}."
    parser.add_argument("--config-name", required=True, metavar="NAME", help="your file, or a preset")
    parser.add_argument(
        "--config-dir", metavar="DIR", help="searched before the working folder, ./configs and the presets"
    )
    if command == "verify":
        parser.add_argument("--tiny", action="store_true", help="shrink the model, keeping heads and layout")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="section.key=value", help="beats the files"
    )
    args, others = parser.parse_known_intermixed_args(arguments)
    if others:  # TRL takes its settings as flags
        flags = [other.partition("=")[0] for other in others if other.startswith("-")]
        hints = [f"\n{flag}: {hint}" for flag in flags if (hint := advice(flag.lstrip("-")))]
        problem = f"unrecognized arguments: {' '.join(others)}. Write a setting as section.key=value."
        parser.error(problem + "".join(hints))
    return args


def _parse_command(arguments: list[str]) -> str:
    parser = argparse.ArgumentParser(prog="msrl", description="RL post-training for language models.")
    parser.add_argument("--version", action="version", version=f"msrl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in (COMMANDS | TOOLS).items():
        commands.add_parser(name, help=summary)
    return str(parser.parse_args(arguments).command)


def _run(command: str, arguments: list[str], algorithm: str | None) -> int:
    if command in TOOLS:
        return int(importlib.import_module(f"{__package__}.{command}").main(arguments))
    args = _parse_options(command, arguments, algorithm)
    config = load_config(args.config_name, args.config_dir, args.overrides, algorithm)
    if _is_rank_0():
        controller.introduce(config)
    if command == "train":
        controller.run("train", config)
        return 0
    if command == "eval":
        return int(importlib.import_module(f"{__package__}.eval").run(config))
    validate(config, require_inputs=command == "check")
    if command == "check":
        return check.run(config)
    if command == "plan":
        return plan.run(config)
    prepare_environment(config, config.run.device)
    from mindspeed_rl_port.commands import verify  # it imports torch, which a refused config should not cost

    return verify.run(config, args.tiny)


def _is_rank_0() -> bool:
    return torchrun_world_size() is None or os.environ["RANK"] == "0"


def _report(error: str) -> None:
    if not _is_rank_0():
        # torchrun stops every rank once one exits. If rank 0 has this error too, it gets to print it and
        # we are stopped here. If not, the error is ours alone and must not be lost.
        time.sleep(RANK_0_HEAD_START_SECONDS)
    _tell(f"Error: {error}\n")


def _tell(text: str) -> None:
    BestEffortStream(sys.stderr).write(printable(text))
