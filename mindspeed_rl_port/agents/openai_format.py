"""OpenAI's chat completions, as they are on the wire: requests to our messages, and replies back."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError

from mindspeed_rl_port.rollout.turns import Turn

Object = dict[str, Any]

_SAMPLING = "every turn is sampled as generate_config.sampling_config says, since that is what is trained"
_TEMPLATE = "set chat_template_kwargs in the config or in the data's rows"
_FREELY = "the policy is sampled freely"
# Programs send these as a matter of course, and can use the reply all the same. Each is named once.
IGNORED = {
    **dict.fromkeys(("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"), _SAMPLING),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), _SAMPLING),
    **dict.fromkeys(("reasoning_effort", "verbosity", "chat_template_kwargs"), _TEMPLATE),
    "parallel_tool_calls": f"{_FREELY}, so a reply may hold several calls",
    "strict": f"{_FREELY}, so a call's arguments may not fit the tool's schema",
    "model": "the policy answers whichever model is named, and every answer is trained",
}
# With any value but those listed, a program would be given something other than what it asked for.
REFUSED: dict[str, tuple[list[Any], str]] = {
    "n": ([1], "Send a request for each answer; they may be sent at once."),
    "tool_choice": (["auto", "none"], 'A call cannot be forced. Use "auto", and reward the call.'),
    "response_format": ([{"type": "text"}], "A form cannot be forced. Ask for it in the prompt."),
    "logprobs": ([False], "The run's rollouts/ has each turn's sampler_log_probs."),
    "top_logprobs": ([0], "The run's rollouts/ has each turn's sampler_log_probs."),
    "modalities": ([["text"]], "The policy writes only text."),
    "functions": ([], "Send tools instead."),
    "function_call": ([], "Send tools instead."),
}
# These are about OpenAI's billing, storage and speed, and never change a reply.
_BOOKKEEPING = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _text_of_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError('the policy reads only text, so each part must be {"type": "text", "text": ...}')
    return "".join(part["text"] for part in content)


def _as_json_text(arguments: Any) -> Any:
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments or "{}"


class _Function(BaseModel):
    name: str
    arguments: Annotated[Json[Object], BeforeValidator(_as_json_text)]


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    """Clients send a reply back with fields of their own, such as `annotations`. Those are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text_of_parts)] = ""
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    audio: None = None
    function_call: None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


_Count = Annotated[int, Field(ge=1, strict=True)]
_Stop = Annotated[str, Field(min_length=1)]


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_Message]  # none, for a row whose prompt is written already
    model: str | None = None
    tools: list[Object] | None = None  # kept as they are, since the order of their keys reaches the prompt
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: Annotated[list[_Stop] | None, BeforeValidator(lambda s: [s] if isinstance(s, str) else s)] = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @property
    def others(self) -> Object:
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}

    def arguments(self) -> tuple[list[Object], list[Object], int | None, list[str] | None]:
        """For the policy: messages, tools, max_tokens and stop."""
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        called: dict[str, str] = {}
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
            if not message.get("tool_calls"):
                message.pop("tool_calls", None)
            called |= {c["id"]: c["function"]["name"] for c in message.get("tool_calls", ()) if "id" in c}
            if message.get("tool_call_id") in called:  # some templates write the tool's name
                message.setdefault("name", called[message["tool_call_id"]])
        tools = [] if self.others.get("tool_choice") == "none" else self.tools or []
        limit = min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)
        return messages, tools, limit, self.stop or None

    def ignored(self, model_name: str) -> list[str]:
        asked = dict.fromkeys(self.others, True) | {
            "parallel_tool_calls": self.others.get("parallel_tool_calls") is False,
            "strict": any(tool["function"].get("strict") for tool in self.tools or ()),
            "model": self.model not in (None, "policy", model_name),
        }
        return [name for name in IGNORED if asked.get(name)]


def read_request(body: bytes) -> ChatRequest:
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])[1:]
        problem = first["msg"].removeprefix("Value error, ")
        raise ApiError(400, "invalid_value", f"{place or 'The body'}: {problem}.", place or None) from None
    for name, value in request.others.items():
        if name in REFUSED:
            allowed, fix = REFUSED[name]
            if value not in allowed:
                problem = f"{name} can only be {' or '.join([*map(json.dumps, allowed), 'left out'])}."
                raise ApiError(400, "unsupported_value", f"{problem} {fix}", name)
        elif name not in IGNORED and name not in _BOOKKEEPING:
            raise ApiError(400, "unsupported_parameter", f"{name} is not supported. Leave it out.", name)
    for index, tool in enumerate(request.tools or ()):
        function, place = tool.get("function"), f"tools[{index}]"
        if tool.get("type") != "function" or not isinstance(function, dict) or not function.get("name"):
            form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            raise ApiError(400, "invalid_value", f"{place} must be {form}.", place)
    return request


def completion(request: ChatRequest, message: Mapping[str, Any], turn: Turn, model_name: str) -> Object:
    sent = {**message, "content": _before_stop(message.get("content") or "", request.stop or ())}
    finish_reason: str = turn.finish_reason
    if calls := sent.pop("tool_calls", None):
        sent["content"] = sent["content"] or None
        sent["tool_calls"] = [_call_on_the_wire(call) for call in calls]
        finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model_name,
        "choices": [{"index": 0, "message": sent, "logprobs": None, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": len(turn.context),
            "completion_tokens": len(turn.ids),
            "total_tokens": len(turn.context) + len(turn.ids),
        },
    }


def as_events(request: ChatRequest, whole: Object) -> Iterator[str]:
    """A completion as server-sent events."""
    (choice,) = whole["choices"]
    delta = dict(choice["message"])
    calls = [{"index": index, **call} for index, call in enumerate(delta.pop("tool_calls", ()))]
    steps = [
        (delta, None),
        *(({"tool_calls": [call]}, None) for call in calls),
        ({}, choice["finish_reason"]),
    ]
    chunks: list[Object] = [
        {"choices": [{"index": 0, "delta": step, "finish_reason": ending}], "usage": None}
        for step, ending in steps
    ]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": []})
    for chunk in chunks:
        yield f"data: {json.dumps(whole | {'object': 'chat.completion.chunk'} | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _call_on_the_wire(call: Object) -> Object:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
