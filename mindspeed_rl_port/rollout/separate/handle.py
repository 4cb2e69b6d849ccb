"""The controller's handle on samplers that have devices of their own."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mindspeed_rl_port.cluster.remote import RemoteGroup
from mindspeed_rl_port.errors import Note, OutOfMemoryError, RunError, UserError
from mindspeed_rl_port.rollout.handle import Rollout, WeightStream
from mindspeed_rl_port.rollout.separate.sampler import RemoteSampler, State
from mindspeed_rl_port.rollout.separate.worker import Orders

STEP_S = 0.02  # the longest that a step waits for a response to finish
LISTEN_S = 0.005  # for one look at all samplers
STOP_WAIT_S = 5.0  # for a sampler, once the run is stopping


class Pool(NamedTuple):
    """The samplers of a run, and the terms on which they are kept."""

    size: int
    start: Callable[[int], RemoteGroup]  # takes the sampler's number, and does not wait for it
    timeout_s: float
    max_restarts: int  # of one sampler, with no finished response in between
    note: Note
    is_stopping: Callable[[], bool]


class SeparateRollout(Rollout):
    """A rank of the base class is a sampler here. Only one that holds `version` is given requests."""

    is_separate = True

    def __init__(self, trainer: RemoteGroup, stop_ids: Sequence[int], pool: Pool) -> None:
        super().__init__(trainer, stop_ids)
        self._trainer, self._pool, self._restarts = trainer, pool, 0
        # Why a sampler cannot be replaced. Raised between an optimizer step and the end of its iteration,
        # it would leave nothing to save.
        self._fault: Exception | None = None
        self._samplers = [RemoteSampler(number, pool.start, pool.timeout_s) for number in range(pool.size)]

    def load(self, weights: WeightStream, version: int) -> None:
        super().load(weights, version)
        self._is_open |= bool(self._drafts)
        self._dispatch()  # the next step may be a while

    def pause(self) -> None:
        """Every sampler hands back what it has drawn, and forgets its requests."""
        self._order_abort()
        while waiting := [each for each in self._in(State.READY) if each.is_called or each.has_orders]:
            for sampler in waiting:
                if not sampler.is_called:
                    sampler.send_orders()
            self._wait_for(waiting)
        self._ranks.clear()

    def make_way(self) -> None:
        """No other role uses these devices. But no update begins in a run that must end."""
        self._raise_fault()

    def pop_metrics(self) -> dict[str, float]:
        restarts, self._restarts = self._restarts, 0
        return super().pop_metrics() | {"rollout/sampler_restarts": restarts}

    def close(self) -> None:
        """A sampler that is dead or stuck by now costs the run nothing."""
        self._wait_for(self._in(State.READY), STOP_WAIT_S)
        for sampler in (idle := self._in(State.READY, State.EMPTY)):
            sampler.begin_close()
        self._wait_for(idle, STOP_WAIT_S)
        for sampler in self._samplers:
            sampler.kill()

    def _sync(self) -> None:
        self.pause()  # a sampler may still be working on what was withdrawn
        while self._counted_from is None and self._in(State.STARTING) and not self._pool.is_stopping():
            self._listen()
            self._restart_lost()
            self._raise_fault()
        self._listen(0)
        self._send_weights(self._in(State.READY, State.EMPTY), are_new=True)
        self._restart_lost()

    def _work(self, in_background: bool) -> None:
        if not in_background and (empty := self._in(State.EMPTY)):
            self._send_weights(empty, are_new=False)
        deadline = time.monotonic() + STEP_S
        while True:
            self._dispatch()
            if self._listen() or time.monotonic() > deadline:
                break
        self._restart_lost()
        if not in_background:
            self._raise_fault()

    def _end_round(self) -> None:
        self._order_abort()
        for sampler in self._in(State.READY):
            if not sampler.is_called:
                sampler.send_orders()

    def _in(self, *states: State) -> list[RemoteSampler]:
        return [sampler for sampler in self._samplers if sampler.state in states]

    def _order_abort(self) -> None:
        self._withdrawn, self._dropped = set(), set()
        for sampler in self._in(State.READY):
            sampler.orders = Orders(abort=True)

    def _dispatch(self) -> None:
        """Calls each sampler that has something to hear or to tell, and no call yet."""
        self._take_back_from_lost()
        ready = self._in(State.READY)
        shares = self._assign([sampler.number for sampler in ready]) if ready else {}
        busy = set(self._ranks.values())
        for sampler in ready:
            sampler.orders.withdrawn |= self._withdrawn
            sampler.orders.dropped |= self._dropped
            sampler.orders.assignments += shares.get(sampler.number, ())
            if not sampler.is_called and (sampler.has_orders or sampler.number in busy):
                sampler.send_orders()
        self._withdrawn, self._dropped = set(), set()

    def _listen(self, wait_s: float = LISTEN_S) -> bool:
        """Takes the replies that have come. Returns whether a response has finished."""
        called = [sampler for sampler in self._samplers if sampler.is_called]
        unfinished = len(self._ranks)
        for sampler in called:
            if news := sampler.listen(wait_s / len(called)):
                self._take([news.tokens], going_on=True)
                self._busy_s += news.busy_s / len(self._samplers)
        if not called:
            time.sleep(wait_s)
        return len(self._ranks) < unfinished

    def _wait_for(self, samplers: Sequence[RemoteSampler], most_s: float = math.inf) -> None:
        """Until their calls have ended, in one way or another."""
        deadline = time.monotonic() + most_s
        while late := [sampler for sampler in samplers if sampler.is_called]:
            self._listen()
            deadline = self._hurry(late, deadline)

    def _hurry(self, late: Sequence[RemoteSampler], deadline: float) -> float:
        """A signal brings the deadline forward. Past it, the samplers are given up."""
        now = time.monotonic()
        for sampler in late if now > deadline else ():
            sampler.give_up(RunError("It did not answer while the run was stopping."))
        return min(deadline, now + STOP_WAIT_S) if self._pool.is_stopping() else deadline

    def _send_weights(self, samplers: Sequence[RemoteSampler], are_new: bool) -> None:
        """The controller watches both sides, so that neither waits for a peer that is gone."""
        trainer, addresses = self._trainer, {}
        if empty := [sampler.number for sampler in samplers if sampler.state is State.EMPTY]:
            addresses = {n: at for own in trainer.call_all("open_links", empty) for n, at in own.items()}
        for sampler in samplers:
            sampler.begin_load(addresses.get(sampler.number))
        trainer.begin("send_weights", [([sampler.number for sampler in samplers], are_new)] * trainer.size)
        deadline = math.inf
        while (failures := trainer.poll(LISTEN_S)) is None:
            self._listen(0)
            deadline = self._hurry(self._in(State.LOADING), deadline)
        self._listen(0)  # a sampler's own account of its failure is the better one
        for number, cause in (failure for own in failures for failure in own.items()):
            self._samplers[number].give_up(RunError(f"The weights did not reach it: {cause}."))
        self._wait_for(samplers)

    def _take_back_from_lost(self) -> None:
        """Their requests go on elsewhere, from the tokens that have been handed back."""
        if lost := {sampler.number for sampler in self._in(State.LOST)}:
            self._ranks = {ticket: rank for ticket, rank in self._ranks.items() if rank not in lost}
            self._episodes |= {
                key: None for key, home in self._episodes.items() if home and home.rank in lost
            }

    def _restart_lost(self) -> None:
        self._take_back_from_lost()
        try:
            for sampler in () if self._fault or self._pool.is_stopping() else self._in(State.LOST):
                self._restart(sampler)
        except (RunError, UserError) as error:
            self._fault = error

    def _restart(self, sampler: RemoteSampler) -> None:
        if isinstance(sampler.error, UserError | OutOfMemoryError):  # a new one would fare no better
            raise sampler.error
        problem, most = f"Sampler {sampler.number} is lost. {sampler.error}", self._pool.max_restarts
        if sampler.losses > most:
            raise RunError(
                f"{problem}\nIt finished no response in {most} restart(s), which is all that "
                "megatron_training.max_restarts allows. Mend the cause, and resume the run."
            )
        self._pool.note(f"{problem}\nRestarting that sampler ({sampler.losses} of {most}).")
        sampler.start()
        self._restarts += 1

    def _raise_fault(self) -> None:
        if self._fault:
            raise self._fault
