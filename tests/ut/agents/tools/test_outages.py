"""Tools on real HTTP clients, against a mock service on loopback."""

import socket
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import openai
import pytest
import requests

from mindspeed_rl_port.agents.failures import EpisodeError
from mindspeed_rl_port.agents.tools.tool import OutageError, ToolError
from tests.support.tool_loop import results_of, tool_loop

CLIENTS = {
    "requests": lambda url, seconds: requests.get(url, timeout=seconds).raise_for_status(),
    "httpx": lambda url, seconds: httpx2.get(url, timeout=seconds).raise_for_status(),
    "urllib": lambda url, seconds: urllib.request.urlopen(url, timeout=seconds),
    "openai": lambda url, seconds: openai.OpenAI(
        base_url=url, api_key="none", timeout=seconds, max_retries=0
    ).models.list(),
}


def fetch(client: str, url: str, seconds: float = 30, then: str = "") -> str:
    """Gets a page.

    Args:
        client: A key of CLIENTS.
        url: The page.
        seconds: How long to wait.
        then: The exception that a failure is turned into.
    """
    try:
        return CLIENTS[client](url, seconds)
    except Exception:
        if then:
            raise {"tool": ToolError, "value": ValueError, "outage": OutageError}[then]("No page.") from None
        raise


class Status(BaseHTTPRequestHandler):
    def do_GET(self):
        if status := int(self.path.split("/")[1]):  # 0 hangs up
            self.send_error(status)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def urls():
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Status) as server,
        socket.create_server(("127.0.0.1", 0)) as silent,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        sockets = {"live": server.socket, "silent": silent, "closed": closed}
        yield {name: f"http://127.0.0.1:{bound.getsockname()[1]}" for name, bound in sockets.items()}
        server.shutdown()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_service_that_is_down_fails_the_episode_and_a_refused_request_does_not(urls, client):
    down = [{"url": f"{urls['live']}/{status}"} for status in (500, 503, 429, 0)]
    down += [{"url": urls["closed"]}, {"url": urls["silent"], "seconds": 0.1}]
    with tool_loop(fetch) as agent:
        for arguments in down:
            with pytest.raises(EpisodeError, match="the tool 'fetch' has an outage"):
                results_of(agent, ("fetch", {"client": client, **arguments}))
        for status in ("400", "404"):
            (text,) = results_of(agent, ("fetch", {"client": client, "url": f"{urls['live']}/{status}"}))
            assert text.startswith("Error: ") and status in text


def test_an_outage_shows_through_another_error_unless_the_tool_says_otherwise(urls):
    def result(url, then):
        return results_of(agent, ("fetch", {"client": "requests", "url": url, "then": then}))

    with tool_loop(fetch) as agent:
        assert result(urls["closed"], "tool") == ["No page."]
        with pytest.raises(EpisodeError, match="outage: ConnectionError"):
            result(urls["closed"], "value")
        with pytest.raises(EpisodeError, match="outage: OutageError: No page"):
            result(f"{urls['live']}/404", "outage")
