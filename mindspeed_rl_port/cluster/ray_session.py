"""Join a running Ray cluster, or start a private one that stays on loopback."""

import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mindspeed_rl_port.cluster.group import environment
from mindspeed_rl_port.cluster.private_ray import LOOPBACK_SWITCH, private_environment
from mindspeed_rl_port.compat.replacing import replacing
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.environment import prepare_environment
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.signals import shielding_children

# Ray's name for each device, and the variable in which it lists those that a process may use.
ACCELERATORS = {"cuda": ("GPU", "CUDA_VISIBLE_DEVICES"), "npu": ("NPU", "ASCEND_RT_VISIBLE_DEVICES")}
OBJECT_STORE_BYTES = 256 * 2**20  # only batches and results pass through it


@dataclass(frozen=True)
class RaySession:
    cpus_per_rank: float
    resource_wait_s: float
    worker_environment: dict[str, str]


@dataclass(frozen=True)
class RankNeeds:
    """What a run asks of Ray beyond a device for each rank."""

    together: int = 1  # each run of this many ranks is on one node
    environment: dict[str, str] = field(default_factory=dict)  # set before a rank's process starts
    prepare: Callable[[], None] | None = None  # runs in a rank's process before it imports torch
    # With separate samplers: the processes that compute at the same time. None is then the controller's.
    processes: int = 0


def rank_needs(config: Config, device: str) -> RankNeeds:
    """Roles may share devices, so every tensor-parallel size counts for every group."""
    sizes = [role.layout.tensor_model_parallel_size for role in config.roles.values()]
    pool = config.separate_devices
    if config.on_policy and config.generate.backend == "vllm" and not pool:
        sizes.append(config.generate.infer_tensor_parallel_size)
    prepare = partial(prepare_environment, config, device)
    processes = pool and pool + config.actor.layout.num_ranks
    return RankNeeds(math.lcm(*sizes), runtime_environment(config)[0], prepare, processes)


@contextmanager
def ray_session() -> Iterator[RaySession]:
    """Connect to Ray. On exit a private cluster is gone, and a joined one keeps running."""
    address = running_cluster()
    with ExitStack() as cleanup:
        yield _start_private(cleanup) if address is None else _join(address, cleanup)


def running_cluster() -> str | None:
    named = os.environ.get("RAY_ADDRESS") or None
    if named == "local":
        return None
    if named not in (None, "auto"):
        if not _answers(named):
            raise UserError(
                f"No Ray cluster answers at RAY_ADDRESS={named}. "
                "Give the head's host:port, or unset it to run on this machine."
            )
        return named
    # `ray start` leaves its address here, and a crash does not remove it.
    record = Path(os.environ.get("RAY_TMPDIR", os.environ.get("TMPDIR", "/tmp")), "ray/ray_current_cluster")
    if os.access(record, os.R_OK) and _answers(started := record.read_text().strip()):
        return started
    if named == "auto":
        raise UserError("RAY_ADDRESS=auto, but no Ray runs on this machine. Run `ray start`, or unset it.")
    return None


def cluster_accelerators() -> list[str] | None:
    """The kinds of device on a running Ray cluster, or None if there is no such cluster."""
    if running_cluster() is None:
        return None
    with ray_session():
        import ray

        resources = ray.cluster_resources()
    return [kind for kind, (resource, _) in ACCELERATORS.items() if resources.get(resource)]


def _answers(address: str) -> bool:
    """Ray itself would retry a dead address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.port is None:
            return False
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError):
        return False
    return True


def _join(address: str, cleanup: ExitStack) -> RaySession:
    on_loopback = urlsplit(f"//{address}").hostname in ("127.0.0.1", "::1", "localhost")
    try:
        with environment({LOOPBACK_SWITCH: "0"} if on_loopback else {}):
            _connect(cleanup, address=address)
    except (ConnectionError, RuntimeError) as error:
        raise UserError(f"Cannot join the Ray cluster at {address}: {error}") from error
    return RaySession(cpus_per_rank=1, resource_wait_s=120, worker_environment={})


def _start_private(cleanup: ExitStack) -> RaySession:
    real_home, variables = os.path.expanduser("~"), private_environment(cleanup)
    with environment(variables), shielding_children():
        _connect(
            cleanup,
            address="local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            _temp_dir=os.path.join(variables["HOME"], "ray"),  # Ray opens this one to every user
        )
    _skip_graceful_shutdown()
    # Nobody else uses this cluster, so ranks may outnumber its cores, and waiting frees no device.
    return RaySession(cpus_per_rank=0.001, resource_wait_s=15, worker_environment={"HOME": real_home})


def _skip_graceful_shutdown() -> None:
    """Ray would send each of its processes a SIGTERM, which they have blocked, and wait for it in vain."""
    from ray._private import worker

    node: Any = worker._global_node
    kill = node.kill_all_processes
    node.kill_all_processes = lambda **options: kill(**options | {"allow_graceful": False})


def _connect(cleanup: ExitStack, **options: Any) -> None:
    # Ray would otherwise rebuild a `uv run` environment for each rank, from a copy of the working directory.
    with environment({"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}):
        import ray
        from ray._private import ray_constants, utils, worker

    if os.environ.get(LOOPBACK_SWITCH) == "0":
        # Ray reads the switch at its first import, which may have been another library's.
        cleanup.enter_context(replacing(ray_constants, ENABLE_RAY_CLUSTER=False))
    # Ray prints its own account of a dead worker whatever log_to_driver says. We report it once.
    cleanup.enter_context(replacing(worker, print_to_stdstream=lambda *args, **kwargs: None))
    # A SIGTERM that comes while Ray starts is ours too.
    cleanup.enter_context(replacing(utils, set_sigterm_handler=lambda handler: None))
    handler = signal.getsignal(signal.SIGTERM)
    cleanup.callback(_on_sigterm, handler)
    cleanup.callback(ray.shutdown, wait_for_processes=True)
    ray.init(log_to_driver=False, logging_level=logging.CRITICAL, **options)
    # Ray's handler prints a native stack and replaces the caller's. Ours unwinds, so cleanup runs.
    _on_sigterm(handler if callable(handler) else _exit)


def _on_sigterm(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)


def _exit(signal_number: int, frame: object) -> None:
    signal.signal(signal_number, signal.SIG_IGN)  # a second one would cut the cleanup short
    raise SystemExit(128 + signal_number)
