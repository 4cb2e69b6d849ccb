"""Calls to ranks outside the controller's thread, and the choice of the error to show when some fail."""

import math
import pickle
import re
import time
import traceback
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

from mindspeed_rl_port.cluster.group import Factory, WorkerGroup
from mindspeed_rl_port.cluster.logs import ending, may_have_run_out_of_memory
from mindspeed_rl_port.cluster.watch import DUMP_WAIT_S, Watch
from mindspeed_rl_port.errors import OutOfMemoryError, RunError, UserError, WorkerDiedError, is_out_of_memory

CLOSE_TIMEOUT_S = 60.0
# How long an error that only says "my peer is gone" waits for news of that peer.
ROOT_CAUSE_WAIT_S = 3.0
PEER_IS_GONE = re.compile(r"(closed|reset) by (remote )?peer|broken pipe|remote process exited", re.I)


class _LostPeerError(WorkerDiedError):
    """The error of a rank that is alive, and says that its peer is not."""


class Rank:
    """The far end of a group. A rank that raises stays alive, so its peers add no errors of their own."""

    def __init__(self, rank: int, own_process: bool = True) -> None:
        self._rank, self._own_process = rank, own_process
        self._worker: Any = self  # until `start`, requests are for this object
        self._watch: Watch | None = None

    def answer(self, request: bytes) -> bytes:
        """The call's result, or the error that the controller is to raise."""
        # Plain pickle copies tensors; multiprocessing's would move them into shared memory.
        try:
            method, args = pickle.loads(request)
            with self._watch.on_rank(self._rank) if self._watch and method != "close" else nullcontext():
                return pickle.dumps(getattr(self._worker, method)(*args))
        except Exception as error:
            return pickle.dumps(self._for_controller(error))

    def prepare(self, watch: Watch | None, prepare: Callable[[], None] | None) -> None:
        self._watch = watch
        if watch and self._own_process:
            watch.take_process(self._rank)
        if prepare:
            prepare()

    def start(self, factory: Factory, size: int, init_method: str) -> None:
        self._worker = factory(self._rank, size, init_method)

    def _for_controller(self, error: Exception) -> UserError | RunError:
        if isinstance(error, UserError | RunError):
            return error
        if is_out_of_memory(error):
            return OutOfMemoryError(f"on rank {self._rank}, {type(error).__name__}: {error}")
        # News of a lost node can take minutes to come by itself.
        kind = _LostPeerError if PEER_IS_GONE.search(str(error)) else RunError
        return kind(f"Rank {self._rank} failed:\n{traceback.format_exc().rstrip()}")


@dataclass
class _Call:
    """One that the ranks are working on."""

    method: str
    deadline: float
    replies: dict[int, Any] = field(default_factory=dict)
    symptom: int | None = None  # the first rank that lost a peer


class RemoteGroup(WorkerGroup):
    """A subclass starts the ranks and carries bytes to and from them. A call past timeout_s is an error."""

    _prepare: Callable[[], None] | None = None  # runs on each rank ahead of the factory's imports
    _prepared = False  # until then, a rank's log holds only earlier starts

    def __init__(
        self,
        factory: Factory,
        size: int,
        watch: Watch | None = None,
        timeout_s: float | None = None,
        waits: bool = True,
    ) -> None:
        """Unless it `waits` for its workers, their start is a call that has begun."""
        super().__init__()
        self._factory, self.size, self._watch = factory, size, watch
        self._timeout_s = min(timeout_s or math.inf, watch.timeout_s + DUMP_WAIT_S) if watch else timeout_s
        with ExitStack() as cleanup:
            init_method = self._start_ranks(cleanup)
            self.begin("prepare", [(watch, self._prepare)] * size)
            self._start_arguments = (factory, size, init_method)
            if waits:
                self.poll()
            cleanup.callback(self._close_workers)
            self.push(cleanup.pop_all())

    @abstractmethod
    def _start_ranks(self, cleanup: ExitStack) -> str:
        """Start a Rank for each rank, tell cleanup how to end them, and return their init_method."""

    @abstractmethod
    def _send(self, ranks: Sequence[int], request: bytes) -> None:
        """Hand one request to these ranks, without waiting for their replies."""

    @abstractmethod
    def _receive(self, ranks: Collection[int], timeout_s: float | None) -> dict[int, Any]:
        """Wait for some of these ranks' replies, an error for a dead one. Empty when the time is up."""

    def call(self, method: str, args_per_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        self.begin(method, args_per_rank)
        results = self.poll()
        assert results is not None
        return results

    def begin(self, method: str, args_per_rank: Sequence[tuple[Any, ...]]) -> None:
        """The first half of a call. `poll` is the second."""
        assert len(args_per_rank) == self.size, f"{len(args_per_rank)} argument lists for {self.size} ranks"
        assert self.usable, "this group is closed, or an earlier call failed"
        self.usable = False
        # The ranks of a replica get the very same objects, which are pickled once.
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for rank, args in enumerate(args_per_rank):
            alike[tuple(map(id, args))].append(rank)
        for ranks in alike.values():
            self._send(ranks, pickle.dumps((method, args_per_rank[ranks[0]])))
        self._call = _Call(method, time.monotonic() + (self._timeout_s or math.inf))

    def poll(self, wait_s: float = math.inf) -> list[Any] | None:
        """The results of the call that has begun, or None if they take over `wait_s` more."""
        results = self._collect(time.monotonic() + wait_s)
        self.usable = results is not None
        if self.usable and self._call.method == "prepare":
            self._prepared = True
            self.begin("start", [self._start_arguments] * self.size)
            return self.poll(wait_s)
        return results

    def kill(self) -> None:
        """Ends the ranks without asking them to close."""
        self.usable = False
        self.close()

    def _close_workers(self) -> None:
        # After a failure some ranks may be stuck in a collective, and can only be ended.
        if self.usable:
            self._timeout_s = CLOSE_TIMEOUT_S
            self.call_all("close")
            self.usable = False

    def _collect(self, until: float) -> list[Any] | None:
        call = self._call
        while pending := [rank for rank in range(self.size) if rank not in call.replies]:
            left = min(call.deadline, until) - time.monotonic()
            arrived = self._receive(pending, None if left == math.inf else left)
            if not arrived:
                if until < call.deadline:
                    return None
                break
            call.replies |= arrived
            for rank, reply in arrived.items():
                if isinstance(reply, _LostPeerError):
                    if call.symptom is None:
                        call.symptom, call.deadline = rank, time.monotonic() + ROOT_CAUSE_WAIT_S
                elif isinstance(reply, UserError | RunError):
                    raise self._with_log(reply, rank)
        if call.symptom is not None:
            raise self._with_log(call.replies[call.symptom], call.symptom)
        if pending:
            stacks = f" {self._watch.report(pending, self.size)}" if self._watch and self._prepared else ""
            late = f"Ranks {pending} did not finish `{call.method}` within {self._timeout_s:g} s."
            raise RunError(f"{late}{stacks}")
        return [call.replies[rank] for rank in range(self.size)]

    def _with_log(self, error: Exception, rank: int) -> Exception:
        if self._watch and self._prepared and isinstance(error, RunError):
            log = self._watch.log_file(rank)
            error.args = (f"{error}{ending(log)}",)
            if type(error) is WorkerDiedError:
                error.may_be_memory = may_have_run_out_of_memory(log)
        return error
