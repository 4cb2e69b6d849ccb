"""The home of a private Ray cluster, and its removal. `python -m` this with a home to remove that cluster."""

import secrets
import shutil
import site
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from mindspeed_rl_port.child import Guard, module_command

LONGEST_TEMP_ROOT = 20  # Ray's socket paths below it must fit in 107 bytes
LOOPBACK_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name, "0" means loopback on Linux too
# One for the life of the process, since Ray keeps the first token that it reads.
TOKEN = secrets.token_hex(32)
MARK = "MSRL_PRIVATE_RAY"  # each of the cluster's processes inherits it, and keeps it when its parent dies
REMOVAL_WAIT_S = 10


def private_environment(cleanup: ExitStack) -> dict[str, str]:
    """Under it Ray's processes stay on this machine. They and their HOME last until cleanup."""
    root = tempfile.gettempdir() if len(tempfile.gettempdir()) <= LONGEST_TEMP_ROOT else "/tmp"
    home = tempfile.mkdtemp(prefix="msrl-", dir=root)
    cleanup.enter_context(Guard(*module_command(__name__, home)))
    cleanup.callback(remove, home)
    # Unless this file is in its home, Ray asks the cloud metadata addresses which cloud it runs on,
    # even with usage statistics off. So Ray's own processes get a home that has it.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": home,
        MARK: home,
        "SPT_NOENV": "1",  # or a process that changes its title overwrites its variables
        "PYTHONUSERBASE": site.getuserbase(),
        LOOPBACK_SWITCH: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": TOKEN,
        # A rank needs its own environment, so workers started ahead of time would go unused.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def remove(home: str) -> None:
    """Left alone, Ray's agents outlive the rest by a minute."""
    deadline = time.monotonic() + REMOVAL_WAIT_S
    while _kill_marked(home) and time.monotonic() < deadline:
        time.sleep(0.05)
    shutil.rmtree(home, ignore_errors=True)


def _kill_marked(home: str) -> bool:
    import psutil  # like Ray, it is not needed by a run of one rank

    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # it has just ended, or is another user's
            if process.environ().get(MARK) == home:
                found = True
                process.kill()
    return found


if __name__ == "__main__":
    remove(sys.argv[1])
