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


class Server:
    """A plain function runs on the main thread and outside the event loop, so it may use alarms and loops."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loop = asyncio.new_event_loop()  # one for all calls, since a client belongs to its first
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def serve(self) -> None:
        ticket, names = self._connection.recv()
        try:
            forms = {name: form_of(name, load_verifier(name)) for name in names}
        except UserError as error:
            self._connection.send((ticket, str(error)))
            return
        self._connection.send((ticket, {name: form.traits for name, form in forms.items()}))
        self._loop.add_reader(self._connection, self._loop.stop)
        while True:
            self._loop.run_forever()  # async calls go on, until the next request comes
            while self._connection.poll():
                ticket, (name, answers, seconds) = self._connection.recv()
                self._call(ticket, forms[name], answers, seconds)

    def _call(self, ticket: int, form: Form, answers: Sequence[Answer], seconds: float) -> None:
        logged: Logged = {}

        async def finish(pending: Awaitable[Any]) -> None:
            try:
                async with asyncio.timeout(seconds) as limit:
                    outcomes = returned(await pending, form, len(answers), logged)
            except BaseException as error:  # a cancellation of the function's own making too
                outcomes = [timed_out(seconds) if limit.expired() else raised(error)] * len(answers)
            del self._tasks[ticket]
            self._reply(ticket, outcomes)

        try:
            if inspect.isawaitable(result := form.call(answers, logged)):
                self._tasks[ticket] = self._loop.create_task(finish(result))
                return
            outcomes = returned(result, form, len(answers), logged)
        except (Exception, SystemExit) as error:
            outcomes = [raised(error)] * len(answers)
        self._reply(ticket, outcomes)

    def _reply(self, ticket: int, outcomes: list[Outcome]) -> None:
        self._connection.send((ticket, outcomes))


if __name__ == "__main__":
    leave_to_controller()
    with suppress(EOFError, ConnectionError):
        Server(parent_connection()).serve()
