"""Training and evaluation from Python.

The controller runs in a child process, since a rank in its process patches torch for good.
"""

import codecs
import locale
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import PIPE
from typing import Any

from mindspeed_rl_port.child import Child, guarded_folder
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.signals import SCHEDULER_SIGNALS, handle

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path | None  # the run's hf/. None if exit_duration_in_mins stopped it early
    metrics: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    adapter: Path | None = None  # with LoRA, the run's adapter/ whenever there is a `model`


def train(config: ConfigSource, *overrides: str) -> Result:
    """Trains or resumes, as `msrl train` does.

    `config` is a preset's name, a path or a mapping of sections. An override is "section.key=value".
    """
    return Result(*_call("train", config, overrides))


def evaluate(config: ConfigSource, *overrides: str) -> dict[str, float]:
    """The eval/* metrics of the model in `load` on the held-out rows. The arguments are those of `train`."""
    return dict(_call("evaluate", config, overrides))


def _call(action: str, config: ConfigSource, overrides: tuple[str, ...]) -> Any:
    from mindspeed_rl_port.config.from_python import WrittenConfig  # every worker imports this module

    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError(
            f"msrl.{action} starts its own ranks, so it cannot run under torchrun. Start the script with "
            "`python`, and set rl_config.actor_resource.num_npus."
        )
    if not isinstance(config, str | os.PathLike | Mapping):
        raise UserError(f"The config should be a preset's name, a path or a mapping, not {config!r:.60}.")
    if others := [override for override in overrides if not isinstance(override, str)]:
        raise UserError(f'An override should be text, as in "rl_config.epochs=2", not {others[0]!r:.60}.')
    with ExitStack() as cleanup:
        source: str | WrittenConfig
        if isinstance(config, Mapping):
            source = WrittenConfig(config, Path(cleanup.enter_context(guarded_folder("msrl-config-"))))
        else:
            path = Path(config).expanduser()
            source = config if isinstance(config, str) and not path.is_file() else str(path.absolute())
        # A notebook's output is not its descriptor. A terminal is passed on, for the progress bar.
        streams = {"stdout": sys.__stdout__, "stderr": sys.__stderr__}
        copied = [name for name, first in streams.items() if getattr(sys, name) is not first]
        print(end="", flush=True)  # what the caller has printed comes first
        child = cleanup.enter_context(Child("mindspeed_rl_port.controller", **dict.fromkeys(copied, PIPE)))
        cleanup.callback(child.stop)
        received = _pass_signals(child, cleanup)
        with suppress(ConnectionError):
            child.connection.send((action, source, overrides))
        outcome = _follow(child, copied)
    for number in received[:1]:
        signal.raise_signal(number)  # the caller's own handler has it now, so Ctrl-C raises KeyboardInterrupt
    if outcome is None:
        raise RunError(f"The controller's process died with exit code {child.stop()}. See the output above.")
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _pass_signals(child: Child, cleanup: ExitStack) -> list[int]:
    """The child saves and stops on these, as the command does. The list fills as they come."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        child.send_signal(number)

    numbers = (signal.SIGINT, *SCHEDULER_SIGNALS)
    handle([n for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)], pass_on, cleanup)
    return received


def _follow(child: Child, copied: list[str]) -> Any:
    """Copies the child's output until it has ended. Returns its reply, or None."""
    outcome, decoder = None, codecs.getincrementaldecoder(locale.getpreferredencoding())
    pipes = {getattr(child, name).fileno(): (getattr(sys, name), decoder("replace")) for name in copied}
    sources: list[Any] = [child.connection, *pipes]
    ready: list[Any]
    # A process that the user's code left running may keep a pipe open.
    while sources and ((ready := wait(sources, timeout=1)) or child.poll() is None):
        for source in ready:
            if source is child.connection:
                sources.remove(source)
                with suppress(EOFError, ConnectionError):
                    outcome = child.connection.recv()
            elif chunk := os.read(source, 2**16):
                stream, text = pipes[source]
                print(text.decode(chunk), end="", file=stream, flush=True)
            else:
                sources.remove(source)
    child.wait()
    return outcome
