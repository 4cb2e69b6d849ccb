import os
import subprocess
import sys

import pytest

from mindspeed_rl_port.cluster import launch, ray_session
from mindspeed_rl_port.devices.select import is_here
from tests.support.gloo_worker import Worker
from tests.support.paths import ROOT


def head_without_a_device():
    """A private cluster that claims an NPU stands for a running one, whose NPUs are on other nodes."""
    os.environ.update(RAY_ADDRESS="local", RAY_OVERRIDE_RESOURCES='{"NPU": 1}')
    found = iter(["running"])  # only the first look finds it, so that joining starts the private one
    ray_session.running_cluster = lambda: next(found, None)
    with launch.open_cluster("auto") as cluster:
        (place,) = cluster.start(Worker, 1).call_all("place")
        assert cluster.device == "npu" and place["pid"] != os.getpid()


@pytest.mark.slow
@pytest.mark.skipif(is_here("npu") or is_here("cuda"), reason="this machine has a device of its own")
def test_a_controller_without_a_device_finds_the_clusters_and_keeps_no_rank():
    """In its own interpreter, since Ray keeps state for the life of a process."""
    program = f"from {__name__} import head_without_a_device as run; run()"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=600)
