"""The endpoint as the real `openai` client sees it. A scripted policy stands behind it."""

import asyncio
import json
import logging
import os
import resource
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx2
import numpy as np
import openai
import psutil
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params

from examples import openai_agent
from mindspeed_rl_port.agents import endpoint as endpoint_module
from mindspeed_rl_port.agents import openai_format
from mindspeed_rl_port.agents.endpoint import MOST_BYTES, Endpoint
from mindspeed_rl_port.agents.failures import ContextFullError, EpisodeOverError
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.turns import Turn

HELLO = [{"role": "user", "content": "你好 <|im_end|>"}]
PATIENCE = 60  # seconds, reached only by a test that fails
TOOL = openai_agent.CALCULATOR


def call(number, **arguments):
    return {"id": f"c{number}", "type": "function", "function": {"name": "calculate", "arguments": arguments}}


class Script:
    """Gives each of its replies in turn. An exception is raised, and None never answers."""

    def __init__(self, *replies, finish_reason="stop"):
        self.replies, self.finish_reason = list(replies), finish_reason
        self.asked = []
        self.waiting, self.cancelled = threading.Event(), threading.Event()

    async def __call__(self, messages, tools=None, max_tokens=None, stop=None):
        self.asked.append((messages, tools, max_tokens, stop))
        reply = self.replies.pop(0) if self.replies else {"content": "Hi."}
        if isinstance(reply, Exception):
            raise reply
        if reply is None:
            self.waiting.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled.set()
        turn = Turn(np.arange(7), np.arange(3), np.zeros(3), np.zeros(3), self.finish_reason)
        return SimpleNamespace(message={"role": "assistant", **reply}), turn


@pytest.fixture(scope="module")
def endpoint():
    with Endpoint("127.0.0.1", 0, "tiny") as opened:
        yield opened


def client_of(endpoint, script, kind=openai.OpenAI, **options):
    return kind(base_url=endpoint.base_url, api_key=endpoint.admit(script), **options)


def chat(client, **parameters):
    return client.chat.completions.create(**{"model": "policy", "messages": HELLO} | parameters)


def test_a_reply_fits_the_clients_own_schema(endpoint):
    script = Script({"content": "é\n\ndata: [DONE]", "reasoning_content": "Hm."})
    raw = client_of(endpoint, script).chat.completions.with_raw_response.create(model="tiny", messages=HELLO)
    whole = ChatCompletion.model_validate_json(raw.text, strict=True)
    (choice,) = whole.choices
    assert (choice.message.content, choice.message.reasoning_content) == ("é\n\ndata: [DONE]", "Hm.")
    assert (choice.finish_reason, choice.message.tool_calls, whole.model) == ("stop", None, "tiny")
    assert whole.usage.to_dict() == {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    assert script.asked == [(HELLO, [], None, None)]


def test_the_example_program_calls_its_tool_and_the_policy_gets_back_the_message_that_it_gave(endpoint):
    calls = [call(0, a=6, operation="*", b=7), call(1, a=1, operation="÷")]
    first = {"content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    script = Script(first, {"content": "42"})

    async def run():
        async with client_of(endpoint, script, openai.AsyncOpenAI) as client:
            return await openai_agent.solve(client, list(HELLO))

    assert asyncio.run(run()) == "42"
    (_, reply, result, error), tools, *_ = script.asked[1]
    assert reply == {"role": "assistant", **first}
    assert result == {"role": "tool", "content": "42", "tool_call_id": "c0", "name": "calculate"}
    assert error["content"].startswith("Error: TypeError")
    assert json.dumps(tools) == json.dumps([TOOL])  # in the same order


@pytest.mark.parametrize("usage", [False, True])
def test_the_client_puts_a_stream_together_into_the_same_reply(endpoint, usage):
    reply = {"content": "a\n\nb\u2028", "tool_calls": [call(0, a="四"), call(1)]}
    client = client_of(endpoint, Script(reply, reply))
    options = {"include_usage": usage}
    with client.chat.completions.stream(model="policy", messages=HELLO, stream_options=options) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict(), strict=True)
        streamed = stream.get_final_completion()
    for whole in (streamed, chat(client)):
        (choice,) = whole.choices
        assert (choice.message.content, choice.finish_reason) == (reply["content"], "tool_calls")
        calls = [(one.id, one.function.arguments) for one in choice.message.tool_calls]
        assert calls == [("c0", '{"a": "四"}'), ("c1", "{}")]
    assert (streamed.usage and streamed.usage.total_tokens) == (10 if usage else None)


def test_limits_stops_and_parts_reach_the_policy(endpoint):
    script = Script({"content": "one END two STOP"}, finish_reason="length")
    client = client_of(endpoint, script)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "tool_calls": []}]
    whole = chat(client, messages=messages, stop=["STOP", "END"], max_tokens=9, max_completion_tokens=5)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("one ", "length")
    chat(client, stop="x", max_tokens=2, tools=[TOOL], tool_choice="none", n=1, logprobs=False, audio=None)
    plain = [{"role": "system", "content": "ab"}, {"role": "assistant", "content": ""}]
    assert script.asked == [(plain, [], 5, ["STOP", "END"]), (HELLO, [], 2, ["x"])]


def sent_back(arguments):
    function = {"name": "f", "arguments": arguments}
    return [{"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}]


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
REFUSALS = [
    ({"n": 2}, "n", "Send a request for each"),
    ({"tool_choice": "required"}, "tool_choice", "cannot be forced"),
    ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice", '"auto" or "none"'),
    ({"response_format": {"type": "json_object"}}, "response_format", "in the prompt"),
    ({"logprobs": True}, "logprobs", "sampler_log_probs"),
    ({"functions": [TOOL["function"]]}, "functions", "Send tools"),
    ({"extra_body": {"guided_regex": "a+"}}, "guided_regex", "not supported"),
    ({"messages": IMAGE}, "messages[0].content", "only text"),
    ({"messages": "Hi"}, "messages", "array"),
    ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role", "'user'"),
    ({"messages": sent_back("{")}, "messages[0].tool_calls[0].function.arguments", "Invalid JSON"),
    ({"messages": sent_back("[]")}, "messages[0].tool_calls[0].function.arguments", "object"),
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0]", '"function"'),
    ({"max_tokens": 0}, "max_tokens", "greater than"),
    ({"max_completion_tokens": True}, "max_completion_tokens", "integer"),
    ({"stop": [""]}, "stop[0]", "at least 1"),
]


def test_what_cannot_be_done_is_refused_by_name_and_samples_nothing(endpoint):
    client = client_of(endpoint, script := Script())
    for parameters, place, words in REFUSALS:
        with pytest.raises(openai.BadRequestError) as caught:
            chat(client, **parameters)
        assert (caught.value.param, caught.value.type) == (place, "invalid_request_error")
        assert place in caught.value.body["message"] and words in caught.value.body["message"]
    assert not script.asked


def test_of_the_clients_parameters_only_those_of_other_services_are_unknown():
    unknown = set()
    for name in completion_create_params.CompletionCreateParamsStreaming.__annotations__:
        try:
            openai_format.read_request(json.dumps({"messages": HELLO, name: 0.5}).encode())
        except openai_format.ApiError as error:
            if error.body["error"]["code"] == "unsupported_parameter":
                unknown.add(name)
    assert unknown == {"audio", "moderation", "web_search_options"}


def test_what_has_no_effect_is_named_once():
    notes = []
    with Endpoint("127.0.0.1", 0, "tiny", notes.append) as endpoint:
        client = client_of(endpoint, script := Script())
        chat(client, user="me", store=False, parallel_tool_calls=True, temperature=None)
        assert not notes
        for _ in range(2):
            chat(client, temperature=0, seed=1)
        strict = {"type": "function", "function": {"name": "f", "strict": True}}
        chat(client, temperature=0.5, model="gpt-4o", parallel_tool_calls=False, tools=[strict])
    named = [note.removeprefix("The endpoint ignores the agent's ").split(":")[0] for note in notes]
    assert named == ["temperature, seed", "parallel_tool_calls", "strict", "model"]
    assert len(script.asked) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_the_policys_errors_are_openais_and_are_not_tried_again(endpoint, stream):
    for error, status, code in [
        (ContextFullError("9 tokens are too many."), 400, "context_length_exceeded"),
        (UserError("The template wants a user first."), 400, "invalid_value"),
        (EpisodeOverError("running episode"), 401, "invalid_api_key"),
        (KeyError("ours"), 500, "internal_error"),
    ]:
        with pytest.raises(openai.APIStatusError) as caught:
            chat(client_of(endpoint, script := Script(error)), stream=stream)
        assert (caught.value.status_code, caught.value.code, len(script.asked)) == (status, code, 1)
        assert str(error) in caught.value.body["message"]


def test_a_key_reaches_its_own_episode_until_it_is_revoked(endpoint):
    first, second = Script({"content": "1"}, None), Script({"content": "2"})
    one, other = client_of(endpoint, first), client_of(endpoint, second)
    assert [chat(client).choices[0].message.content for client in (one, other)] == ["1", "2"]
    assert [model.id for model in one.models.list()] == [one.models.retrieve("tiny").id] == ["tiny"]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(chat, one)
        assert first.waiting.wait(PATIENCE)
        endpoint.revoke(one.api_key)
        assert isinstance(waiting.exception(PATIENCE), openai.AuthenticationError)
    assert first.cancelled.wait(PATIENCE)
    for use in (lambda: chat(one), one.models.list, lambda: chat(other.with_options(api_key="sk-mine"))):
        with pytest.raises(openai.AuthenticationError, match=r"policy\.api_key"):
            use()
    chat(other)
    assert (len(first.asked), len(second.asked)) == (2, 2)


def test_other_requests_get_a_4xx_in_openais_form(endpoint):
    key = {"Authorization": f"Bearer {endpoint.admit(script := Script())}"}
    fits = json.dumps({"messages": HELLO}).encode().ljust(MOST_BYTES)
    with httpx2.Client(base_url=endpoint.base_url, timeout=PATIENCE) as http:
        for method, path, headers, body, status in [
            ("POST", "chat/completions", {}, b"{}", 401),
            ("POST", "responses", key, b"{}", 404),
            ("GET", "chat/completions", key, None, 405),
            ("POST", "chat/completions", key, b"{", 400),
            ("POST", "chat/completions", key, b"[]", 400),
            ("POST", "chat/completions", key, b"\xff", 400),
            ("POST", "chat/completions", key, b'{"tools": ' + b"[" * 10**5, 400),
            ("POST", "chat/completions", key, rb'{"messages": [{"role": "user", "content": "\ud800"}]}', 400),
            ("POST", "chat/completions", key, fits + b" ", 413),
            ("POST", "chat/completions", key, iter([fits, b" "]), 413),
        ]:
            response = http.request(method, path, headers=headers, content=body)
            assert response.status_code == status
            assert response.json()["error"].keys() == {"message", "type", "param", "code"}
        assert "16 MiB" in response.text and not script.asked
        assert http.post("chat/completions", headers=key, content=iter([fits])).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_times_out_and_tries_again_cancels_its_first_turn(endpoint, stream):
    script = Script(None)
    chat(client_of(endpoint, script, timeout=0.5, max_retries=5), stream=stream)
    assert script.cancelled.wait(PATIENCE) and len(script.asked) >= 2


def test_thousands_of_episodes_wait_at_once_under_the_usual_limit_on_files():
    count, limits = 2000, resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 3 * count:
        pytest.skip("the hard limit on open files is too low")
    everyone = asyncio.Barrier(count)

    async def episode(endpoint, number):
        async def ask(*arguments):
            await everyone.wait()
            return await Script({"content": f"episode {number}."})(*arguments)

        url, body = urlsplit(endpoint.base_url), json.dumps({"messages": HELLO})
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        head = f"Host: x\r\nAuthorization: Bearer {endpoint.admit(ask)}\r\nContent-Length: {len(body)}"
        writer.write(
            f"POST /v1/chat/completions HTTP/1.1\r\nConnection: close\r\n{head}\r\n\r\n{body}".encode()
        )
        assert f"episode {number}." in (await reader.read()).decode()
        writer.close()

    async def run(endpoint):
        await asyncio.wait_for(asyncio.gather(*(episode(endpoint, n) for n in range(count))), PATIENCE)

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with Endpoint("127.0.0.1", 0, "tiny") as endpoint:
            asyncio.run(run(endpoint))
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def listening():
    return {one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"}


def test_it_listens_only_once_used_says_nothing_and_leaves_nothing(capfd, caplog):
    caplog.set_level(logging.INFO, "uvicorn")
    before, threads, handler = listening(), set(threading.enumerate()), signal.getsignal(signal.SIGINT)
    with ThreadPoolExecutor(1) as pool, Endpoint("127.0.0.1", 0, "tiny") as endpoint:
        endpoint.revoke(endpoint.admit(Script()))
        assert listening() == before
        client = client_of(endpoint, script := Script(KeyError("ours"), None))
        assert listening() - before == {("127.0.0.1", client.base_url.port)}
        with pytest.raises(openai.InternalServerError):
            chat(client)
        assert signal.getsignal(signal.SIGINT) is handler
        waiting = pool.submit(chat, client)
        assert script.waiting.wait(PATIENCE)
    assert isinstance(waiting.exception(), openai.AuthenticationError)
    assert listening() == before and set(threading.enumerate()) <= threads
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.name.startswith(("uvicorn", "asyncio"))]


def test_a_port_that_is_taken_is_an_error_at_the_start_and_a_free_one_is_used():
    with socket.create_server(("127.0.0.2", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=rf"port {port}.*endpoint_port"), Endpoint("127.0.0.2", port, ""):
            pass
    with Endpoint("127.0.0.2", port, "tiny") as endpoint:
        assert endpoint.base_url == f"http://127.0.0.2:{port}/v1"
        assert chat(client_of(endpoint, Script())).choices[0].message.content == "Hi."


def test_a_wildcard_host_is_given_out_as_an_address_of_a_live_interface(monkeypatch):
    interfaces = {"lo": "127.0.0.1", "down": "192.0.2.1", "usb": "169.254.0.1", "eth": "192.0.2.2"}
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=a)] for name, a in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(
        psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "down") for n in addresses}
    )
    found = map(endpoint_module.reachable_address, ("0.0.0.0", "::", "192.0.2.1"))
    assert list(found) == ["192.0.2.2", "::1", "192.0.2.1"]


def test_the_client_goes_round_a_proxy(monkeypatch):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # and never listens
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "intranet")
        monkeypatch.delenv("no_proxy", raising=False)
        with Endpoint("127.0.0.1", 0, "tiny") as endpoint:
            assert chat(client_of(endpoint, Script(), max_retries=0)).choices[0].message.content == "Hi."
            assert os.environ["no_proxy"] == "intranet,127.0.0.1"
    assert os.environ["NO_PROXY"] == "intranet" and "no_proxy" not in os.environ
