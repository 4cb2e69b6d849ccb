"""Ranks on this machine's devices, without Ray. Where the devices are too few, all share the first.

A process that has started a driver cannot fork, and a new one takes many seconds to import Megatron and
open its device. So ranks are new interpreters, which are kept for the next group unless a call has failed.
"""

import functools
import os
import subprocess
from multiprocessing import Pipe
from unittest.mock import patch

from mindspeed_rl_port.child import import_path, module_command
from mindspeed_rl_port.cluster.forked import ONE_THREAD
from mindspeed_rl_port.cluster.group import LOOPBACK_ENVIRONMENT, file_store
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.cluster.pipes import PipeGroup
from mindspeed_rl_port.devices.environment import prepare_environment
from mindspeed_rl_port.devices.select import PLATFORMS, visible_devices
from mindspeed_rl_port.engine import links
from tests.hardware import staged

CALL_TIMEOUT_S = 1800  # the report's own limit for a case comes long before
# Megatron's models outlive their group, and so do its gloo threads. Hundreds of those starve a process.
MOST_GROUPS_A_PROCESS = 8
VARIABLES = {
    **LOOPBACK_ENVIRONMENT,
    **ONE_THREAD,
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # as under TP, so that one process serves every layout
}


class RankProcess:
    def __init__(self, variables):
        self.groups_served = 0
        self.connection, theirs = Pipe()
        with theirs:
            command = module_command("tests.hardware.rank", str(theirs.fileno()))
            env = os.environ | variables | {"PYTHONPATH": import_path()}
            self.process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()])

    def end(self):
        self.connection.close()
        self.process.kill()
        self.process.wait()


class Pool:
    """Idle processes, by the settings that a process cannot change once it has run."""

    def __init__(self):
        self._idle = []

    def take(self, settings, variables):
        found = next((entry for entry in self._idle if entry[0] == settings), None)
        if found is None:
            return RankProcess(variables)
        self._idle.remove(found)
        return found[1]

    def give_back(self, settings, process):
        self._idle.append((settings, process))

    def close(self):
        while self._idle:
            self._idle.pop()[1].end()


class LocalCluster(Cluster):
    def __init__(self, config, pool=None):
        """Without a pool, its processes serve one group."""
        super().__init__(config.run.device)
        self._config, self._pool = config, pool

    def _start(self, factory, size, share_with, watch):
        shared = size > visible_devices(self.device)
        with patch.dict(os.environ, VARIABLES):
            before = set(os.environ.items())
            prepare_environment(self._config, self.device)
            variables = VARIABLES | dict(os.environ.items() - before)
        # HCCL's variables follow the model's size, and any will do for these tiny ones.
        fixed = {name: value for name, value in variables.items() if not name.startswith("HCCL_")}
        settings = (self.device, shared, self._config.run.npu_deterministic, fixed)
        indices = [0] * size if shared else range(size)
        ranks = [((*settings, index), variables | {"LOCAL_RANK": str(index)}) for index in indices]
        prepare = functools.partial(_share_device, self.device) if shared else None
        return _Group(factory, ranks, self._pool, prepare, watch)


@functools.cache
def _share_device(kind):
    """Runs on a rank."""
    staged.install(kind)
    PLATFORMS[kind].BACKEND = staged.BACKEND
    links.TIMED_BYTES = links.CPU_TIMED_BYTES  # there is no link whose speed is worth the time


class _Group(PipeGroup):
    def __init__(self, factory, ranks, pool, prepare, watch):
        self._ranks, self._pool, self._prepare = ranks, pool, prepare
        self._closed_well = False
        super().__init__(factory, len(ranks), watch, CALL_TIMEOUT_S)

    def _start_ranks(self, cleanup):
        self._processes = [(self._pool or Pool()).take(*rank) for rank in self._ranks]
        cleanup.callback(self._release)
        self._connections = [process.connection for process in self._processes]
        for rank in range(self.size):
            self._send([rank], str(rank).encode())
        return cleanup.enter_context(file_store())

    def call(self, method, *args):
        results = super().call(method, *args)
        self._closed_well = method == "close"
        return results

    def _release(self):
        for (settings, _), process in zip(self._ranks, self._processes, strict=True):
            process.groups_served += 1
            if self._closed_well and self._pool and process.groups_served < MOST_GROUPS_A_PROCESS:
                self._pool.give_back(settings, process)
            else:
                process.end()

    def _cause_of_death(self, rank):
        return f"exit status {self._processes[rank].process.wait()}."
