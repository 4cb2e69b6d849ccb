"""Runs users' agents and tools away from the controller's thread, so that none can stall the sampler."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

BLOCKED_SECONDS = 2.0  # in one piece of work, after which the shared loop counts as blocked
_BEAT_SECONDS = 0.1
# Between threads, asyncio replaces a plain TimeoutError by a new one, and outages.py needs its traceback.
_TracedTimeout = type("TimeoutError", (TimeoutError,), {})


class UserCalls(AbstractContextManager["UserCalls"]):
    """Async functions share one loop for the whole run, since a client or a lock belongs to its first.

    Every thread is a daemon. Python cannot end one that hangs, so that one is left behind.
    """

    def __init__(self) -> None:
        self._loop, self._beats = asyncio.new_event_loop(), 0
        self._last_seen: tuple[object, float] = None, 0.0  # what that loop was doing, and since when
        self._closing = asyncio.Event()
        self._thread = _in_thread(self._serve)

    def __exit__(self, *exception: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(BLOCKED_SECONDS)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Cancelling this cancels an async function. A plain one runs on, and its result is dropped."""
        work = partial(function, *args, **kwargs)
        if inspect.iscoroutinefunction(function):
            return await self._on_shared_loop(work)
        result = await _in_own_thread(work)
        return await self._on_shared_loop(lambda: result) if inspect.isawaitable(result) else result

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Waits for a call, where no loop is running."""
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.get_loop().run_until_complete(self.call(function, *args, **kwargs))

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            self._beat()
            runner.run(self._closing.wait())

    def _beat(self) -> None:
        self._beats += 1
        self._loop.call_later(_BEAT_SECONDS, self._beat)

    def _is_blocked(self) -> bool:
        """A loop that goes from task to task is only busy, however late its beat is."""
        doing, now = (self._beats, asyncio.current_task(self._loop)), time.monotonic()
        if doing != self._last_seen[0]:
            self._last_seen = doing, now
        return now - self._last_seen[1] > BLOCKED_SECONDS

    async def _on_shared_loop(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """While some other call blocks that loop, one that has not started gets a loop of its own."""
        started = threading.Lock()  # whichever side takes it runs the call

        async def unless_moved() -> Any:
            return await _awaited(work) if started.acquire(blocking=False) else None

        result = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(unless_moved(), self._loop))
        try:
            while not started.locked():
                if self._is_blocked() and started.acquire(blocking=False):
                    return await _in_own_thread(lambda: asyncio.run(_awaited(work)))
                await asyncio.wait([result], timeout=_BEAT_SECONDS)
            return await result
        finally:
            result.cancel()


async def _awaited(work: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await work()
    except (SystemExit, KeyboardInterrupt, TimeoutError) as error:  # the first two would end the loop
        raise _as_exception(error) from error.__cause__
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise _as_exception(error) from error  # of the function's own making


async def _in_own_thread(work: Callable[[], Any]) -> Any:
    result: Future[Any] = Future()

    def settle() -> None:
        with suppress(InvalidStateError):  # the caller has given up
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(_as_exception(error))

    _in_thread(settle)
    return await asyncio.wrap_future(result)


def _as_exception(error: BaseException) -> Exception:
    """An asyncio future cannot carry StopIteration, and sys.exit() in a tool must not end the run."""
    if type(error) is TimeoutError:
        return _TracedTimeout(*error.args).with_traceback(error.__traceback__)
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(repr(error)).with_traceback(error.__traceback__)


def _in_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread
