"""TRL's environments: one object an episode, whose public methods are tools and which may give the reward."""

import inspect
import math
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, SupportsFloat

from mindspeed_rl_port.agents.failures import EpisodeError
from mindspeed_rl_port.agents.tools.caller import described, within
from mindspeed_rl_port.agents.tools.functions import Signature
from mindspeed_rl_port.agents.tools.results import as_text
from mindspeed_rl_port.agents.tools.tool import Tool
from mindspeed_rl_port.agents.user_calls import UserCalls
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.errors import Note, UserError

CLOSE_SECONDS = 10.0


class Environment:
    """What `rl_config.environment` names. One object is made at start-up, to learn its methods."""

    def __init__(self, spec: str, user_calls: UserCalls, timeout: float, note: Note) -> None:
        self.factory, self.user_calls, self.timeout = load_function(spec), user_calls, timeout
        self._place, self._note = f"rl_config.environment '{spec}'", note
        self.closer: str | None = None
        self.signatures: dict[str, Signature] = {}
        self.in_use: set[int] = set()  # the ids of the episodes' objects
        self.has_reward = self._notes_closing = False  # `close` may count on `reset`, which the probe skips
        user_calls.run(self._probe)
        self._notes_closing = True

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["Instance"]:
        instance = Instance(self)
        try:
            await instance.create()
            yield instance
        finally:
            try:
                await instance.close()
            except EpisodeError as error:  # the episode itself is over, and stands
                if self._notes_closing:
                    self._note(f"After an episode, {error}. Later errors in closing are not shown.")
                self._notes_closing = False

    async def _probe(self) -> None:
        try:
            async with self.opened() as instance:
                self._read(instance.object)
        except EpisodeError as error:
            raise UserError(
                f"{self._place} must make an object when called with no arguments, but {error}."
            ) from None

    def _read(self, probe: Any) -> None:
        # Listed on the class, as TRL does, since listing an object's members would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(type(probe), inspect.isfunction)]
        methods = {name: getattr(probe, name) for name in names if not name.startswith("_")}
        closers = [name for name in ("close", "aclose") if name in methods and _needs_nothing(methods[name])]
        self.closer = closers[0] if closers else None
        if "reset" not in methods:
            raise UserError(f"{self._place} has no method `reset`. Add `def reset(self, **row)`.")
        self.has_reward = "get_reward" in methods
        if self.has_reward and not _needs_nothing(methods["get_reward"]):
            raise UserError(
                f"{self._place}: `get_reward` must take no arguments. Keep what it needs in `reset`."
            )
        for name in sorted(methods.keys() - {"reset", "get_reward", *closers}):
            place = f"{self._place}: its method `{name}` (start the name with _ if it is not meant as a tool)"
            self.signatures[name] = Signature(methods[name], place)


class Instance:
    """One episode's object. Its plain methods share a thread, as a sqlite3 connection demands."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self.object: Any = None
        self._is_stuck = False
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        Thread(target=self._work, name="environment", daemon=True).start()

    async def create(self) -> None:
        made = await self._step("constructor", self._environment.factory)
        if id(made) in self._environment.in_use:  # they would get each other's state and rewards
            raise EpisodeError("rl_config.environment gave two episodes one object. Make a new one each time")
        self._environment.in_use.add(id(made))
        self.object = made

    async def reset(self, row: Mapping[str, Any]) -> str:
        """Returns what is to follow the prompt's last message."""
        parameters = inspect.signature(self.object.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        columns = {name: deepcopy(cell) for name, cell in row.items() if takes_all or name in parameters}
        observation = await self._step("`reset`", partial(self.object.reset, **columns))
        return "" if observation is None else as_text(observation)

    def tools(self) -> list[Tool]:
        signatures = self._environment.signatures.items()
        return [signature.tool(getattr(self.object, name), self._call) for name, signature in signatures]

    async def reward(self) -> float | None:
        if not self._environment.has_reward:
            return None
        reward = await self._step("`get_reward`", self.object.get_reward)
        if reward is not None and (not isinstance(reward, SupportsFloat) or math.isinf(reward)):
            raise EpisodeError(f"the environment's `get_reward` returned {reward!r:.60}, not a finite number")
        return None if reward is None or math.isnan(reward) else float(reward)  # NaN is TRL's "no reward"

    async def close(self) -> None:
        self._environment.in_use.discard(id(self.object))  # first, since closing may return it to a pool
        try:
            if self.object is not None and (closer := self._environment.closer):
                await self._step(f"`{closer}`", getattr(self.object, closer), CLOSE_SECONDS)
        finally:
            self._jobs.put(None)

    async def _step(self, name: str, function: Callable[[], Any], seconds: float | None = None) -> Any:
        """The model has no part in these calls, so any error fails the episode."""
        subject = f"the environment's {name}"

        async def run() -> Any:
            try:
                return await self._call(function)
            except Exception as error:
                raise EpisodeError(f"{subject} raised {described(error)}") from error

        return await within(seconds or self._environment.timeout, subject, run())

    async def _call(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        job = partial(function, **arguments)
        if inspect.iscoroutinefunction(function) or self._is_stuck:
            return await self._environment.user_calls.call(job)
        future: Future[Any] = Future()
        self._jobs.put((future, job))
        try:
            return await self._environment.user_calls.call(future.result)
        finally:
            # It was given up, and `close` must not wait behind it.
            self._is_stuck = not future.cancel() and not future.done()

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


def _needs_nothing(method: Callable[..., Any]) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
