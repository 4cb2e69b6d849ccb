"""Notes which of a config's values the working code reads, in the controller and on the ranks."""

import inspect
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mindspeed_rl_port.config.schema.section import Section
from mindspeed_rl_port.verify.probe import ProbeWorker
from tests.support.paths import ROOT

STAND_INS = str(ROOT / "simulator" / "site")
# What these modules read, or have others read for them, changes nothing that a run does.
NOT_WORK = tuple(
    f"mindspeed_rl_port.{module}"
    for module in (
        "config.load",
        "config.maths_keys",
        "config.mindspeed",
        "config.rules",
        "memory",
        "rollout.backend",  # it lists the keys that the chosen back end ignores
        "run.identity",
        "tracking.diagnosis",
        "tracking.report",
    )
)


def _is_work(frame):
    in_package = False
    while frame:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith(NOT_WORK) or function == "to_yaml" or function.endswith("notices"):
            return False
        in_package |= module.startswith("mindspeed_rl_port.") and ".config.schema." not in module
        frame = frame.f_back
    return in_package


@contextmanager
def noting_reads(config):
    file, seen = Path(config.run.save).with_name("reads.txt"), set()

    def read(section, name):
        kind = type(section)
        field = f"{kind.__name__}.{name}"
        if name in kind.model_fields and field not in seen and _is_work(inspect.currentframe().f_back):
            seen.add(field)
            with file.open("a") as lines:
                lines.write(f"{field}\n")
        return object.__getattribute__(section, name)

    Section.__getattribute__ = read
    try:
        yield
    finally:
        del Section.__getattribute__


class ReadingWorker(ProbeWorker):
    def __init__(self, config, *others, **named):
        sys.path.insert(0, STAND_INS)
        self._until_exit = ExitStack()
        self._until_exit.enter_context(noting_reads(config))
        super().__init__(config, *others, **named)


def reads_in(folder):
    """Each as CLASS.FIELD, from all the runs in the folder."""
    return {field for file in folder.glob("*/reads.txt") for field in file.read_text().split()}
