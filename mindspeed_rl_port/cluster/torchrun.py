"""A group made of torchrun's processes. Rank 0 runs the controller, and its worker in a thread."""

import json
import os
import secrets
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Client, Connection, Listener
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from mindspeed_rl_port.cluster.group import LOOPBACK_ENVIRONMENT, environment
from mindspeed_rl_port.cluster.logs import capturing
from mindspeed_rl_port.cluster.pipes import PipeGroup, answer_until_closed
from mindspeed_rl_port.cluster.remote import Rank
from mindspeed_rl_port.config.resolve import torchrun_world_size
from mindspeed_rl_port.signals import leave_to_controller

# The controller may spend long on data and downloads before it opens the group.
INVITATION_WAIT = timedelta(hours=24)
_SCHEME = "torchrun"


def is_follower() -> bool:
    """Whether this process should call serve() in place of running the controller."""
    return torchrun_world_size() is not None and os.environ["RANK"] != "0"


def serve() -> None:
    """Be a worker until rank 0 closes its group."""
    store = _store()
    invitation = json.loads(store.get(_key()))
    if invitation is None:
        return
    host, port, secret = invitation
    rank = int(os.environ["RANK"])
    connection = Client((host, port), authkey=secret.encode())
    connection.send(rank)
    # torchrun signals every rank. Rank 0 needs the others in order to save, and then closes the group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    leave_to_controller()
    with environment(_variables()):
        answer_until_closed(Rank(rank), connection)


def dismiss_followers() -> None:
    """Let the other ranks' serve() return, when rank 0 will open no group."""
    _store().set(_key(), json.dumps(None))


class TorchrunGroup(PipeGroup):
    """Rank 0's handle on all ranks. A job has one."""

    def _start_ranks(self, cleanup: ExitStack) -> str:
        cleanup.enter_context(environment(_variables()))
        self._log = self._watch.share_process(cleanup) if self._watch else None
        rank, (ours, theirs) = Rank(0, own_process=False), Pipe()
        # In the controller's thread, a collective that a failed peer never enters would hide its error.
        thread = threading.Thread(target=answer_until_closed, args=(rank, theirs), daemon=True)
        thread.start()
        cleanup.callback(thread.join, timeout=10)  # once the peers have left, their collectives fail
        self._connections = [cleanup.enter_context(each) for each in (ours, *self._invite_followers())]
        return f"{_SCHEME}://{secrets.token_hex(8)}"

    def call(self, method: str, args_per_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        with capturing(self._log):
            return super().call(method, args_per_rank)

    def _invite_followers(self) -> list[Connection]:
        # Rank 0's node may know its own name only as a loopback address, so it cannot listen by name.
        interface, host = ("127.0.0.1", "127.0.0.1") if _on_one_machine() else ("", os.environ["MASTER_ADDR"])
        secret = secrets.token_hex(32)
        self._store = _store()  # kept, since rank 0 may be the one that hosts it
        with Listener((interface, 0), backlog=self.size, authkey=secret.encode()) as listener:
            self._store.set(_key(), json.dumps([host, listener.address[1], secret]))
            followers = [listener.accept() for _ in range(self.size - 1)]
        return sorted(followers, key=lambda connection: connection.recv())

    def _cause_of_death(self, rank: int) -> str:
        return "its connection closed. torchrun's report has its exit code."


def _store() -> Any:
    store, _, _ = next(dist.rendezvous("env://", timeout=INVITATION_WAIT))
    return store


def _keys_of_this_attempt(url: str, **options: Any) -> Iterator[tuple[dist.Store, int, int]]:
    """With plain env://, ranks that torchrun has restarted would find their dead forerunners' addresses."""
    parts = urlsplit(url)
    store, rank, size = next(dist.rendezvous(f"env://?{parts.query}", **options))
    yield dist.PrefixStore(parts.netloc, store), rank, size


dist.register_rendezvous_handler(_SCHEME, _keys_of_this_attempt)


def _key() -> str:
    # The store outlives torchrun's restarts.
    return f"msrl/invitation/{os.environ['TORCHELASTIC_RESTART_COUNT']}"


def _on_one_machine() -> bool:
    return os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]


def _variables() -> dict[str, str]:
    return LOOPBACK_ENVIRONMENT if _on_one_machine() else {}
