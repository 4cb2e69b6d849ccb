"""The tool that looks up passages in a retrieval service with Search-R1's `/retrieve`."""

import json
from contextlib import ExitStack
from math import inf
from typing import Any

from pydantic import BaseModel

from mindspeed_rl_port.agents.tools.service import Service
from mindspeed_rl_port.agents.tools.tool import Tool, ToolError
from mindspeed_rl_port.config.service_tools import SearchSettings

_ATTEMPTS = 10


class _Document(BaseModel):
    contents: str  # its first line is the title


class _Hit(BaseModel):
    document: _Document


class _Reply(BaseModel):
    result: list[list[_Hit]]  # for each query


def search_tool(settings: SearchSettings, schema: dict[str, Any], cleanup: ExitStack) -> Tool:
    service = Service(settings.retrieval_service_url, settings.timeout, _ATTEMPTS, cleanup)

    async def call(arguments: dict[str, Any]) -> str:
        queries = arguments.get("query_list")
        # The service would refuse these, and the model's mistake would then pass for an outage.
        if not (queries and isinstance(queries, list) and all(isinstance(query, str) for query in queries)):
            raise ToolError(_as_result("Error: `query_list` must be a list of one or more strings."))
        reply = await service.post({"queries": queries, "topk": settings.topk, "return_scores": True}, _Reply)
        found = "\n---\n".join(map(_passages, reply.result))
        return _as_result(found if any(reply.result) else "No search results found.")

    return Tool(schema["function"]["name"], schema, call, settings.calls_at_once, timeout=inf)


def _passages(hits: list[_Hit]) -> str:
    parts = [hit.document.contents.partition("\n") for hit in hits]
    passages = [f"Doc {rank} (Title: {title})\n{text}" for rank, (title, _, text) in enumerate(parts, 1)]
    return "\n\n".join(passages).strip()


def _as_result(text: str) -> str:
    return json.dumps({"result": text}, ensure_ascii=False)
