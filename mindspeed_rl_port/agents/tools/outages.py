"""Tells a service that is down from a call that went wrong, whichever HTTP client a tool uses."""

import traceback
from http import HTTPStatus

from mindspeed_rl_port.agents.tools.tool import OutageError, ToolError

# By name, so that no client is imported. A class counts with all of its subclasses.
_NO_CONNECTION = {
    *("ConnectionError", "gaierror", "URLError", "IncompleteRead"),  # Python; the first also requests, redis
    *("Timeout", "ChunkedEncodingError", "RetryError"),  # requests
    *("MaxRetryError", "ReadTimeoutError"),  # urllib3
    *("NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"),  # httpx
    *("ClientConnectionError", "ClientPayloadError", "ConnectionClosed"),  # aiohttp, websockets
}
_RAISE_PLAIN_TIMEOUTS = {"socket", "ssl", "aiohttp"}


def outage_in(error: BaseException | None) -> BaseException | None:
    """This error, or one that led to it, if it shows an outage. A `ToolError` is the tool's own verdict."""
    if error is None or isinstance(error, ToolError):
        return None
    if isinstance(error, OutageError):
        return error
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(outage_in, error.exceptions)), None)
    if status := _http_status(error):
        is_down = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
        return error if is_down else None
    if _NO_CONNECTION & {kind.__name__ for kind in type(error).__mro__} or _is_network_timeout(error):
        return error
    return outage_in(error.__cause__ or error.__context__)


def _http_status(error: BaseException) -> int | None:
    holders = error, getattr(error, "response", None)
    statuses = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status")]
    return next((status for status in statuses if isinstance(status, int) and 100 <= status < 600), None)


def _is_network_timeout(error: BaseException) -> bool:
    """A tool's own limit on the model's code raises the same type as a socket does."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = {module.partition(".")[0] for module in modules}
    return isinstance(error, TimeoutError) and bool(packages & _RAISE_PLAIN_TIMEOUTS)
