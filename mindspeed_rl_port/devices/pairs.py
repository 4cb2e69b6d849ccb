"""A process group of two, beside any that the two processes are in. Either may die without the other."""

import os
import threading
from datetime import timedelta
from itertools import count
from typing import Any

import torch.distributed as dist

from mindspeed_rl_port.devices.select import Device

# Under these a failed collective raises in its caller. Otherwise a watchdog thread ends the process.
_RAISE_IN_CALLER = {"nccl": "TORCH_NCCL_BLOCKING_WAIT", "hccl": "HCCL_BLOCKING_WAIT"}
_NUMBERS, _BUILDING = count(), threading.Lock()


def join_pair(device: Device, store: dist.Store, rank: int, host: str, timeout: timedelta) -> Any:
    """`host` is this process's address."""
    if device.backend == "gloo":
        # GLOO_SOCKET_IFNAME names the loopback if the trainer's ranks share a node, wherever the peer is.
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
        return gloo(store, rank, 2, options)
    variable = _RAISE_IN_CALLER[device.backend]
    with _BUILDING:
        before, os.environ[variable] = os.environ.get(variable, "0"), "1"
        # torch has no public way to a group outside the default one. It puts the group's name, which must be
        # new in this process, before each key, and so the two ends must agree on it.
        name: Any = store.compare_set("pair", "", f"pair-{os.getpid()}-{next(_NUMBERS)}").decode()
        try:
            build: Any = dist.distributed_c10d._new_process_group_helper
            group, _ = build(2, rank, [], device.backend, store, group_name=name, timeout=timeout)
        finally:
            os.environ[variable] = before
    return group
