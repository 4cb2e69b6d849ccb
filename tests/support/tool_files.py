"""Writes tool files with MindSpeed-RL's keys, and calls their tools as the loop does."""

import asyncio
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from mindspeed_rl_port.agents.tools.caller import Caller
from mindspeed_rl_port.agents.tools.files import tools_in_file
from mindspeed_rl_port.agents.tools.tool import episode_row
from mindspeed_rl_port.agents.user_calls import UserCalls
from tests.support.chat_models import schema

RETOOL = "mindspeed_rl.tools.retool.ReTool"


def write_tools(*entries, file="tools.yaml"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(yaml.safe_dump({"tools": list(entries)}, sort_keys=False))
    return str(file)


def sandbox_entry(url, class_name=RETOOL, **settings):
    config = {"sandbox_fusion_url": f"{url}/run_code", "num_workers": 128, "rate_limit": 128}
    config |= {"enable_global_rate_limit": True, "default_timeout": 30, "default_language": "python"}
    config |= {"memory_limit_mb": 512, "type": "native", **settings}
    return {"class_name": class_name, "config": config, "tool_schema": schema("run", code="string")}


class OpenTools:
    def __init__(self, tools, notes):
        self.tools, self.notes = {tool.name: tool for tool in tools}, notes
        self.timeout = 60

    def call_all(self, calls, row=None):
        """At once. Each call is a name and its arguments."""

        async def run():
            episode_row.set(row or {})
            caller = Caller(128, self.timeout, self.notes.append)
            return await asyncio.gather(*(caller.call(self.tools, *call) for call in calls))

        return asyncio.run(run())

    def call(self, name, /, row=None, **arguments):
        return self.call_all([(name, arguments)], row)[0]


@contextmanager
def opened(file):
    notes = []
    with UserCalls() as user_calls, ExitStack() as cleanup:
        yield OpenTools(tools_in_file(file, user_calls, cleanup, notes.append), notes)
