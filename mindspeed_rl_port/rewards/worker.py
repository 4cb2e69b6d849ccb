"""A grading process. It is sent the verifiers' names, and then calls to make, each with a ticket."""

import asyncio
import inspect
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from mindspeed_rl_port.child import parent_connection
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards.forms import Answer, Form, Logged, form_of
from mindspeed_rl_port.rewards.outcomes import Outcome, raised, returned, timed_out
from mindspeed_rl_port.rewards.verifiers import load_verifier
from mindspeed_rl_port.signals import leave_to_controller

_TICK_SECONDS = 0.05
_MOST_BLOCKED_SHARE = 0.1  # of a call's time, beyond which its lateness proves nothing


class Server:
    """A plain function runs on the main thread and outside the event loop, so it may use alarms and loops."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loop = asyncio.new_event_loop()  # one for all calls, since a client belongs to its first
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._blocked_seconds = 0.0

    def serve(self) -> None:
        ticket, names = self._connection.recv()
        try:
            forms = {name: form_of(name, load_verifier(name)) for name in names}
        except UserError as error:
            self._connection.send((ticket, str(error)))
            return
        self._connection.send((ticket, {name: form.traits for name, form in forms.items()}))
        self._loop.add_reader(self._connection, self._loop.stop)
        self._tick(self._loop.time())
        while True:
            self._loop.run_forever()  # async calls go on, until the next request comes
            while self._connection.poll():
                ticket, (name, answers, seconds) = self._connection.recv()
                self._call(ticket, forms[name], answers, seconds)

    def _tick(self, due: float) -> None:
        """A tick is late by the time for which some call kept the others waiting."""
        self._blocked_seconds += self._loop.time() - due
        self._loop.call_at(due := self._loop.time() + _TICK_SECONDS, self._tick, due)

    def _call(self, ticket: int, form: Form, answers: Sequence[Answer], seconds: float) -> None:
        logged: Logged = {}

        async def finish(pending: Awaitable[Any]) -> None:
            blocked_before = self._blocked_seconds
            outcomes: list[Outcome] | None
            try:
                async with asyncio.timeout(seconds) as limit:
                    outcomes = returned(await pending, form, len(answers), logged)
            except BaseException as error:  # a cancellation of the function's own making too
                outcomes = [timed_out(seconds) if limit.expired() else raised(error)] * len(answers)
            if limit.expired() and self._blocked_seconds - blocked_before > _MOST_BLOCKED_SHARE * seconds:
                outcomes = None  # it may not be this call's fault
            del self._tasks[ticket]
            self._reply(ticket, outcomes)

        try:
            if inspect.isawaitable(result := form.call(answers, logged)):
                self._tasks[ticket] = self._loop.create_task(finish(result))
                return
            outcomes = returned(result, form, len(answers), logged)
        except BaseException as error:
            outcomes = [raised(error)] * len(answers)
        self._reply(ticket, outcomes)

    def _reply(self, ticket: int, outcomes: list[Outcome] | None) -> None:
        self._connection.send((ticket, outcomes))


if __name__ == "__main__":
    leave_to_controller()
    with suppress(EOFError, ConnectionError):
        Server(parent_connection()).serve()
