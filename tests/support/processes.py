"""For tests that start processes: keeping them off the network, and finding those that are left."""

import shutil
import subprocess
import time

import pytest


def isolated():
    """A command's prefix that leaves it only loopback, since torchrun listens on every interface."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs `unshare -rn` and `ip`")
    return prefix


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def survivors(pids, patience_s=30):
    deadline = time.monotonic() + patience_s
    while (pids := [pid for pid in pids if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return pids
