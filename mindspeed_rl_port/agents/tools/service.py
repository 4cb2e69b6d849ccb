"""The client of an HTTP service behind a built-in tool."""

import asyncio
from contextlib import ExitStack
from typing import Any, TypeVar

import httpx2
from pydantic import BaseModel, HttpUrl, ValidationError

from mindspeed_rl_port.agents.tools.tool import OutageError
from mindspeed_rl_port.agents.user_calls import UserCalls

Reply = TypeVar("Reply", bound=BaseModel)
PAUSE_SECONDS = 1.0  # before the second attempt. Each later pause is that much longer
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Service:
    """It has a loop of its own, so that neither sampling nor users' code counts as the service's time."""

    def __init__(self, url: HttpUrl, seconds: float, attempts: int, cleanup: ExitStack) -> None:
        self.name = f"the service at {url.host}:{url.port}"  # the rest of the URL may hold a secret
        self._url, self._seconds, self._attempts = str(url), seconds, attempts
        self._calls = cleanup.enter_context(UserCalls())
        # The tool's own limit bounds the connections.
        self._client = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=None), timeout=None)
        cleanup.callback(self._calls.run, self._client.aclose)

    async def post(self, request: dict[str, Any], kind: type[Reply]) -> Reply:
        """Always ends, so the tool needs no timeout."""
        content = await self._calls.call(self._post, request)
        try:
            return kind.model_validate_json(content)
        except ValidationError:
            raise OutageError(f"{self.name} gave a reply of another form: {content[:200]!r}") from None

    async def _post(self, request: dict[str, Any]) -> bytes:
        for attempt in range(self._attempts):
            await asyncio.sleep(attempt * PAUSE_SECONDS)
            try:
                async with asyncio.timeout(self._seconds):
                    response = await self._client.post(self._url, json=request, follow_redirects=True)
            except TimeoutError:
                cause = f"gave no answer in {self._seconds:g} s"
            except httpx2.RequestError as error:
                cause = f"cannot be reached ({type(error).__name__}: {error})"
            else:
                if response.is_success:
                    return response.content
                cause = f"answered with status {response.status_code}"
                if response.status_code not in _PASSING_STATUSES:
                    raise OutageError(f"{self.name} {cause}. Check its URL in the tool file")
        raise OutageError(f"{self.name} {cause}, in the last of {self._attempts} attempts")
