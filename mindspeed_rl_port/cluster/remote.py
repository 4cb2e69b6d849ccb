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
from dataclasses import dataclass
from typing import Any

from mindspeed_rl_port.cluster.group import Factory, WorkerGroup
from mindspeed_rl_port.cluster.logs import ending, may_have_run_out_of_memory
from mindspeed_rl_port.cluster.watch import DUMP_WAIT_S, Watch, watch_of
from mindspeed_rl_port.errors import OutOfMemoryError, RunError, UserError, WorkerDiedError, is_out_of_memory

PREPARE, START, CLOSE = "prepare", "start", "close"
CLOSE_TIMEOUT_S = 60.0
# How long an error that only says "my peer is gone" waits for news of that peer.
ROOT_CAUSE_WAIT_S = 3.0
PEER_IS_GONE = re.compile(r"(closed|reset) by (remote )?peer|broken pipe|remote process exited", re.I)


@dataclass(frozen=True)
class Failure:
    """The reply of a rank that raised or died."""

    error: UserError | RunError
    blames_peer: bool = False

    @staticmethod
    def of_exception(rank: int, error: Exception) -> "Failure":
        if isinstance(error, UserError | RunError):
            return Failure(error)
        if is_out_of_memory(error):
            return Failure(OutOfMemoryError(f"on rank {rank}, {type(error).__name__}: {error}"))
        message = f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
        if PEER_IS_GONE.search(str(error)):  # news of a lost node can take minutes to come by itself
            return Failure(WorkerDiedError(message), blames_peer=True)
        return Failure(RunError(message))

    @staticmethod
    def of_death(rank: int, cause: str) -> "Failure":
        return Failure(WorkerDiedError(f"Rank {rank} died: {cause}"))


class Rank:
    """The far end of a group. A rank that raises stays alive, so its peers add no errors of their own."""

    def __init__(self, rank: int, factory: Factory | None = None, own_process: bool = True) -> None:
        self._rank = rank
        self._factory = factory  # in place of the controller's
        self._worker: Any = None
        self._own_process = own_process
        self._watch: Watch | None = None

    def answer(self, request: bytes) -> bytes:
        # Plain pickle copies tensors; multiprocessing's would move them into shared memory.
        try:
            method, args = pickle.loads(request)
            with self._watch.on_rank(self._rank) if self._watch and method != CLOSE else nullcontext():
                return pickle.dumps(self._run(method, args))
        except Exception as error:
            return pickle.dumps(Failure.of_exception(self._rank, error))

    def _run(self, method: str, args: tuple[Any, ...]) -> Any:
        if self._worker is not None:
            return getattr(self._worker, method)(*args)
        if method == PREPARE:
            self._watch, prepare = args
            if self._watch and self._own_process:
                self._watch.take_process(self._rank)
            return prepare and prepare()
        assert method == START
        factory, size, init_method = args
        self._worker = (self._factory or factory)(self._rank, size, init_method)
        return None


class RemoteGroup(WorkerGroup):
    """A subclass starts the ranks and carries bytes to and from them."""

    _prepare: Callable[[], None] | None = None  # runs on each rank ahead of the factory's imports

    def __init__(self, factory: Factory, size: int, timeout_s: float | None = None) -> None:
        self.size = size
        self._watch = watch_of(factory)
        if self._watch:
            timeout_s = min(timeout_s or math.inf, self._watch.timeout_s + DUMP_WAIT_S)
        self._timeout_s = timeout_s
        self.usable = False
        with ExitStack() as cleanup:
            init_method = self._start_ranks(cleanup)
            self._exchange(PREPARE, [(self._watch, self._prepare)] * size, timeout_s)
            self._exchange(START, [(factory, size, init_method)] * size, timeout_s)
            self._cleanup = cleanup.pop_all()

    @abstractmethod
    def _start_ranks(self, cleanup: ExitStack) -> str:
        """Start a Rank for each rank, tell cleanup how to end them, and return their init_method."""

    @abstractmethod
    def _send(self, ranks: Sequence[int], request: bytes) -> None:
        """Hand one request to these ranks, without waiting for their replies."""

    @abstractmethod
    def _receive(self, ranks: Collection[int], timeout_s: float | None) -> dict[int, Any]:
        """Wait for some of these ranks' replies, a Failure for a dead one. Empty when the time is up."""

    def call(self, method: str, args_per_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        assert len(args_per_rank) == self.size, f"{len(args_per_rank)} argument lists for {self.size} ranks"
        assert self.usable, "this group is closed, or an earlier call failed"
        return self._exchange(method, args_per_rank, self._timeout_s)

    def close(self) -> None:
        with self._cleanup:
            # After a failure some ranks may be stuck in a collective, and can only be ended.
            if self.usable:
                self._exchange(CLOSE, [()] * self.size, CLOSE_TIMEOUT_S)
                self.usable = False

    def _exchange(
        self, method: str, args_per_rank: Sequence[tuple[Any, ...]], timeout_s: float | None
    ) -> list[Any]:
        self.usable = False
        # The ranks of a replica get the very same objects, which are pickled once.
        alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for rank, args in enumerate(args_per_rank):
            alike[tuple(map(id, args))].append(rank)
        for ranks in alike.values():
            self._send(ranks, pickle.dumps((method, args_per_rank[ranks[0]])))
        results = self._collect(method, timeout_s)
        self.usable = True
        return results

    def _collect(self, method: str, timeout_s: float | None) -> list[Any]:
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        replies: dict[int, Any] = {}
        symptom: int | None = None  # a rank that lost a peer
        while pending := [rank for rank in range(self.size) if rank not in replies]:
            arrived = self._receive(pending, None if deadline is None else deadline - time.monotonic())
            if not arrived:
                break
            replies |= arrived
            for rank in sorted(rank for rank in arrived if isinstance(arrived[rank], Failure)):
                if not arrived[rank].blames_peer:
                    raise self._with_log(arrived[rank], rank, method)
                if symptom is None:
                    symptom, deadline = rank, time.monotonic() + ROOT_CAUSE_WAIT_S
        if symptom is not None:
            raise self._with_log(replies[symptom], symptom, method)
        if pending:
            stacks = f" {self._watch.report(pending, self.size)}" if self._watch else ""
            raise RunError(f"Ranks {pending} did not finish `{method}` within {timeout_s:g} s.{stacks}")
        return [replies[rank] for rank in range(self.size)]

    def _with_log(self, failure: Failure, rank: int, method: str) -> Exception:
        error = failure.error
        # Until a rank is prepared, its file holds only earlier starts.
        if self._watch and method != PREPARE and isinstance(error, RunError):
            log = self._watch.log_file(rank)
            error.args = (f"{error}{ending(log)}",)
            if isinstance(error, WorkerDiedError) and not failure.blames_peer:
                error.may_be_memory = may_have_run_out_of_memory(log)
        return error
