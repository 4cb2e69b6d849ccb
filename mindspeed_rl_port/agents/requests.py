"""One episode's requests to the sampler, as things to await and as turns for a checkpoint."""

import asyncio
from dataclasses import replace

from mindspeed_rl_port.agents.failures import EpisodeOverError
from mindspeed_rl_port.packing.routes import Routes
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.rollout.turns import Request, Turn
from mindspeed_rl_port.run.saved_groups import SavedAttempt, SavedTurn

Awaited = dict[int, asyncio.Future[Turn]]  # by ticket, for all episodes


class Requests:
    """A coroutine cannot be saved. So a resumed agent starts again, and is given the turns that it had."""

    def __init__(self, rollout: Rollout, awaited: Awaited, saved: SavedAttempt, with_routes: bool) -> None:
        self._rollout, self._awaited, self._with_routes = rollout, awaited, with_routes
        self._latest_routes: Routes | None = None
        self._turns = dict(saved)
        self._digests: dict[int, str] = {}  # of the unanswered requests, by ticket

    async def submit(self, request: Request) -> Turn:
        digest = request.digest
        begun = Turn(request.context, *self._turns[digest]) if digest in self._turns else None
        if begun and begun.finish_reason != "paused" and (begun.routes or not self._with_routes):
            self._latest_routes = begun.routes
            return begun if self._with_routes else replace(begun, routes=None)
        ticket = self._rollout.submit(replace(request, with_routes=self._with_routes), begun)
        self._digests[ticket], self._awaited[ticket] = digest, asyncio.get_running_loop().create_future()
        try:
            turn = await self._awaited[ticket]
        finally:
            del self._digests[ticket]
            if self._awaited.pop(ticket, None):  # its caller gave up
                self._rollout.withdraw(ticket)
        if turn.routes:
            self._latest_routes = turn.routes.after(self._latest_routes)
            turn = replace(turn, routes=self._latest_routes)
        self._turns[digest] = _saved(turn)
        return turn

    def so_far(self) -> SavedAttempt:
        unanswered = (ticket for ticket in self._digests if ticket in self._awaited)
        return self._turns | {self._digests[t]: _saved(self._rollout.so_far(t)) for t in unanswered}

    def close(self, episode: int) -> None:
        """A call that the agent left running ends with it."""
        for ticket in self._digests:
            if (awaited := self._awaited.pop(ticket, None)) and not awaited.done():
                awaited.set_exception(EpisodeOverError("This episode has ended."))
        self._rollout.drop(episode)


def _saved(turn: Turn) -> SavedTurn:
    return SavedTurn(turn.ids, turn.log_probs, turn.versions, turn.finish_reason, turn.routes)
