"""The policy as an OpenAI-style chat endpoint, served from a thread of its own."""

import asyncio
import ipaddress
import json
import logging
import os
import resource
import secrets
import socket
import threading
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import psutil
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mindspeed_rl_port.agents import openai_format
from mindspeed_rl_port.agents.dialogue import Reply
from mindspeed_rl_port.agents.failures import ContextFullError, EpisodeOverError
from mindspeed_rl_port.agents.openai_format import ApiError, ChatRequest
from mindspeed_rl_port.errors import Note, UserError
from mindspeed_rl_port.rollout.turns import Turn

MOST_BYTES = 16 * 2**20  # of a request's body
MOST_CONNECTIONS = 2**15
IDLE_SECONDS = 75  # longer than clients keep a connection, so that none is closed just as it is used again
Ask = Callable[..., Coroutine[Any, Any, tuple[Reply, Turn]]]  # (messages, tools, max_tokens, stop)
_BAD_KEY = "The key is not that of a running episode. Send policy.api_key, which ends with its episode."


class _Admitted(NamedTuple):
    ask: Ask
    revoked: asyncio.Event


class Endpoint(AbstractContextManager["Endpoint"]):
    """It listens from the first use of `base_url`. Its methods may be called from any thread."""

    def __init__(self, host: str, port: int | None, model_name: str, note: Note | None = None) -> None:
        self._host, self._port, self._model_name, self._note = host, port or 0, model_name, note
        self._admitted: dict[str, _Admitted] = {}
        self._named: set[str] = set()
        self._lock = threading.Lock()
        self._cleanup = ExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._url = ""
        self._is_closed = False

    def __enter__(self) -> Self:
        if self._port:  # a port that is taken should stop the run at its start, not fail each episode
            self._listen().close()
        return self

    def __exit__(self, *exc_info: object) -> None:
        for key in list(self._admitted):
            self.revoke(key)
        with self._lock:
            self._is_closed, self._loop = True, None
        self._cleanup.close()

    @property
    def base_url(self) -> str:
        with self._lock:
            if not self._url:
                if self._is_closed:
                    raise EpisodeOverError("The run has ended.")
                self._url = self._start()
            return self._url

    def admit(self, ask: Ask) -> str:
        key = f"msrl-{secrets.token_urlsafe(24)}"
        self._admitted[key] = _Admitted(ask, asyncio.Event())
        return key

    def revoke(self, key: str) -> None:
        """Requests that are still waiting are refused too."""
        with self._lock:
            if (admitted := self._admitted.pop(key, None)) and self._loop:
                self._loop.call_soon_threadsafe(admitted.revoked.set)

    def _listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            return socket.create_server((self._host, self._port), family=family, backlog=MOST_CONNECTIONS)
        except OSError as error:
            raise UserError(
                f"The endpoint cannot listen on {self._host}, port {self._port}: {error.strerror}. Set "
                "rl_config.endpoint_host to an address of this machine, and leave rl_config.endpoint_port "
                "unset to take any free port."
            ) from None

    def _start(self) -> str:
        listener = self._cleanup.enter_context(self._listen())
        address, port = listener.getsockname()[:2]
        address = reachable_address(address)
        self._cleanup.enter_context(_bypassing_proxies(address))
        self._cleanup.enter_context(_more_open_files())
        app = Starlette(
            routes=[
                Route("/v1/chat/completions", self._complete, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
            ],
            exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _refusal),
        )
        server = uvicorn.Server(
            uvicorn.Config(
                app,
                ws="none",
                lifespan="off",
                log_config=None,
                backlog=MOST_CONNECTIONS,
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=1,
            )
        )
        loop = self._loop = asyncio.new_event_loop()

        def serve() -> None:  # uvicorn leaves signals alone outside the main thread
            with _quiet_in_this_thread(), asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(server.serve([listener]))

        thread = threading.Thread(target=serve, name="endpoint", daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(setattr, server, "should_exit", True)
        return f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"

    def _admission(self, request: Request) -> _Admitted:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (admitted := self._admitted.get(key.strip())):
            raise ApiError(401, "invalid_api_key", _BAD_KEY)
        return admitted

    async def _models(self, request: Request) -> Response:
        self._admission(request)
        name = request.path_params.get("name")
        model = {"id": name or self._model_name, "object": "model", "created": 0, "owned_by": "msrl"}
        return _json(model if name else {"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        admitted = self._admission(request)
        chat = openai_format.read_request(await _read_body(request))
        self._name_ignored(chat)
        try:
            reply, turn = await _ask_while_wanted(admitted, chat, request)
        except EpisodeOverError:
            raise ApiError(401, "invalid_api_key", _BAD_KEY) from None
        except ContextFullError as error:
            raise ApiError(400, "context_length_exceeded", str(error), "messages") from None
        except UserError as error:
            raise ApiError(400, "invalid_value", str(error)) from None
        whole = openai_format.completion(chat, reply.message, turn, self._model_name)
        if chat.stream:
            return Response("".join(openai_format.as_events(chat, whole)), media_type="text/event-stream")
        return _json(whole)

    def _name_ignored(self, chat: ChatRequest) -> None:
        by_reason = defaultdict(list)
        for name in chat.ignored(self._model_name):
            if name not in self._named:
                self._named.add(name)
                by_reason[openai_format.IGNORED[name]].append(name)
        for reason, names in by_reason.items():
            if self._note:
                self._note(f"The endpoint ignores the agent's {', '.join(names)}: {reason}.")


async def _read_body(request: Request) -> bytes:
    """Counted as it comes, since a chunked body states no length."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise ApiError(413, "request_too_large", f"A request may be {MOST_BYTES // 2**20} MiB at most.")
    return bytes(body)


async def _ask_while_wanted(admitted: _Admitted, chat: ChatRequest, request: Request) -> tuple[Reply, Turn]:
    """A turn that the agent will never see must not be trained, so a client that hangs up cancels it."""
    asking = asyncio.create_task(admitted.ask(*chat.arguments()))
    hung_up = asyncio.ensure_future(request.receive())  # after the body, nothing else can come
    tasks: list[asyncio.Future[Any]] = [asking, hung_up, asyncio.create_task(admitted.revoked.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not asking.done() or asking.cancelled():
            raise EpisodeOverError(_BAD_KEY)
        return asking.result()
    finally:
        for task in tasks:
            task.cancel()


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        served = "The endpoint serves POST /v1/chat/completions and GET /v1/models"
        error = ApiError(
            error.status_code, "unknown_url", f"{served}, not {request.method} {request.url.path}."
        )
    if not isinstance(error, ApiError):
        error = ApiError(500, "internal_error", f"{type(error).__name__}: {error}")
    return _json(error.body, error.status)


def _json(body: object, status: int = 200) -> Response:
    # The header tells OpenAI's clients that an error would only come again.
    return Response(json.dumps(body), status, {"x-should-retry": "false"}, "application/json")


def reachable_address(bound: str) -> str:
    """0.0.0.0 and :: are nowhere to connect to, so the address of the first live interface stands in."""
    if not (wildcard := ipaddress.ip_address(bound)).is_unspecified:
        return bound
    family, loopback = (socket.AF_INET, "127.0.0.1") if wildcard.version == 4 else (socket.AF_INET6, "::1")
    live = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    entries = (entry for name, found in psutil.net_if_addrs().items() if name in live for entry in found)
    addresses = (ipaddress.ip_address(entry.address) for entry in entries if entry.family == family)
    return next((str(one) for one in addresses if not one.is_loopback and not one.is_link_local), loopback)


@contextmanager
def _bypassing_proxies(address: str) -> Iterator[None]:
    """Clients obey http_proxy even for loopback, and would send the key and the conversation there."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.pop("no", "")
    names = ("no_proxy", "NO_PROXY") if proxies and exempt != "*" else ()
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(dict.fromkeys(names, f"{exempt},{address}".lstrip(",")))
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _more_open_files() -> Iterator[None]:
    """Both ends of each connection may be in this process, and the usual limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * MOST_CONNECTIONS)), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextmanager
def _quiet_in_this_thread() -> Iterator[None]:
    """uvicorn's loggers are global, and the caller may run a server of its own."""
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with ExitStack() as filters:
        for logger in map(logging.getLogger, ("uvicorn.error", "uvicorn.access")):
            logger.addFilter(is_from_elsewhere)
            filters.callback(logger.removeFilter, is_from_elsewhere)
        yield
