"""Tool files and classes as users of MindSpeed-RL and verl have written them. Neither is installed."""

import json
import sys
from pathlib import Path

import pytest

from mindspeed_rl_port.agents.failures import EpisodeError
from mindspeed_rl_port.config.tool_file import read_tool_file, tool_file_content
from mindspeed_rl_port.errors import UserError
from tests.support.chat_models import schema
from tests.support.tool_files import RETOOL, opened, sandbox_entry, write_tools

URL = "http://127.0.0.1:1"  # only read, and never called
SYNC = """
import threading
from mindspeed_rl.tools.base_tool import BaseTool
from mindspeed_rl.tools.utils.schemas import OpenAIFunctionToolSchema
from mindspeed_rl.utils.loggers import Loggers

Loggers("mine").info("loaded")
both, events = threading.Barrier(2), []

class Mine(BaseTool):
    def create(self, instance_id=None, **kwargs):
        if self.config.get("broken"):
            raise KeyError("no seat")
        return super().create(instance_id)

    def execute(self, instance_id, parameters, **kwargs):
        events.append((instance_id, threading.current_thread()))
        if parameters.get("meet"):
            both.wait(30)
        return f"{self.name}: {self.config['factor'] / parameters['n']}", 0.0, {}

    def release(self, instance_id, **kwargs):
        events.remove((instance_id, threading.current_thread()))
"""
ASYNC = """
import asyncio, threading
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

released = threading.Semaphore(0)

class Mine(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.loop, self.truths = asyncio.get_running_loop(), {}

    def get_openai_tool_schema(self):
        guesses = {"type": "array", "items": {"type": "string"}}
        function = {"name": "guess", "parameters": {"type": "object", "properties": {"guesses": guesses}}}
        return OpenAIFunctionToolSchema.model_validate({"type": "function", "function": function})

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create()
        self.truths[instance_id] = kwargs["create_kwargs"]
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        assert self.loop is asyncio.get_running_loop()
        await asyncio.sleep(parameters.get("sleep", 0))
        return ToolResponse(text=str(self.truths[instance_id]), image=parameters.get("image")), 0.5, {}

    async def calc_reward(self, instance_id, **kwargs):
        return 1.0

    async def release(self, instance_id, **kwargs):
        await asyncio.sleep(0)
        released.release()
"""
FUNCTIONS = '''
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse

@function_tool
def add(a: int, b: int):
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return {"sum": a + b}

@function_tool("hello")
async def greet():
    """Greets."""
    return ToolResponse(text="hi"), 1.0

@function_tool(schema={"type": "function", "function": {"name": "echo"}})
def echo(**words):
    return add(1, 1), None, words
'''
SERVER = """
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("mine")
server.tool(name="secret")(lambda: os.environ["WORD"])
server.tool(name="other")(lambda: "other")
server.run()
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_tools", None)


def class_file(source, module="my_tools", **entry):
    file = Path(*module.split(".")).with_suffix(".py")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(source)
    return write_tools({"class_name": f"{module}.Mine", **entry})


def sync_file(source=SYNC, module="my_tools", **config):
    return class_file(source, module, config={"factor": 6} | config, tool_schema=schema("divide", n="number"))


def test_a_sync_class_runs_calls_at_once_and_releases_each_in_its_thread():
    with opened(sync_file()) as tools:
        assert json.dumps(tools.tools["divide"].schema) == json.dumps(schema("divide", n="number"))
        results = tools.call_all([("divide", {"n": n, "meet": True}) for n in (2, 3)])
        assert results == [("divide: 3.0", False), ("divide: 2.0", False)] and not tools.notes
        assert tools.call("divide", n=0) == ("Error: ZeroDivisionError: division by zero", True)
    assert sys.modules["my_tools"].events == []
    assert "mindspeed_rl" not in sys.modules and "verl" not in sys.modules


def test_a_class_may_lie_in_a_checkout_that_cannot_be_imported():
    file = sync_file(module="mindspeed_rl.tools.mine")
    for folder in ("mindspeed_rl", "mindspeed_rl/tools"):
        Path(folder, "__init__.py").write_text("import a_package_that_is_not_installed")
    with opened(file) as tools:
        assert tools.call("divide", n=6).text == "divide: 1.0"


def test_a_class_may_be_named_by_its_file():
    Path("far").mkdir()
    Path("far/mine.py").write_text(ASYNC)
    with opened(write_tools({"class_name": "${here}/mine.py:Mine"}, file="far/tools.yaml")) as tools:
        assert tools.call("guess") == ("{}", False)


def test_a_fault_in_create_is_not_the_models():
    with opened(sync_file(broken=True)) as tools, pytest.raises(EpisodeError, match=r"`create`.*no seat"):
        tools.call("divide", n=1)


def test_a_verl_class_gets_its_rows_kwargs_and_what_is_unused_is_named():
    kwargs = {"create_kwargs": {"truth": "18", "of_another_row": None}, "execute_kwargs": {"x": 1}}
    extra_info = {"tools_kwargs": {"guess": kwargs, "other": None}, "tool_selection": ["guess"]}
    with opened(class_file(ASYNC, config={"type": "native"})) as tools:
        assert '"items": {"type": "string"}' in json.dumps(tools.tools["guess"].schema)
        for cell in (extra_info, json.dumps(extra_info)):
            assert tools.call("guess", row={"extra_info": cell}) == ("{'truth': '18'}", False)
        assert tools.call("guess").text == "{}"
        with pytest.raises(EpisodeError, match="an image"):
            tools.call("guess", image=["pixels"])
    named = ("calc_reward", "tool_selection", "execute_kwargs", "step reward")
    assert all(words in note for words, note in zip(named, tools.notes, strict=True))


def test_a_call_that_is_given_up_is_released():
    with opened(class_file(ASYNC)) as tools:
        tools.timeout = 0.3
        with pytest.raises(EpisodeError, match="did not answer"):
            tools.call("guess", sleep=600)
        assert sys.modules["my_tools"].released.acquire(timeout=30)


def test_verls_function_tools():
    Path("functions.py").write_text(FUNCTIONS)
    with opened("functions.py") as tools:
        assert [tool.schema["function"]["name"] for tool in tools.tools.values()] == ["add", "hello", "echo"]
        results = tools.call_all([("add", {"a": 2, "b": 3}), ("hello", {}), ("echo", {"function": 1})])
    assert results == [('{"sum": 5}', False), ("hi", False), ('{"sum": 2}', False)]
    assert len(tools.notes) == 1 and "'hello' returns a step reward" in tools.notes[0]


def test_mcp_servers_in_both_forms(monkeypatch):
    monkeypatch.setenv("MY_WORD", "tide")
    server = {"command": sys.executable, "args": ["${here}/server.py"], "env": {"WORD": "${MY_WORD}"}}
    Path("server.py").write_text(SERVER)
    Path("servers.json").write_text(json.dumps({"mcpServers": {"mine": server}}, indent="\t"))
    mcp = {"mcp_servers_config_path": "./servers.json", "tool_selected_list": ["secret"]}
    config = {"type": "mcp", "rate_limit": 3, "timeout": 99}
    file = write_tools(
        {"class_name": "verl.tools.mcp_search_tool.MCPSearchTool", "config": config, "mcp": mcp}
    )
    assert read_tool_file("servers.json").entries[0].servers == read_tool_file(file).entries[0].servers
    with opened(file) as tools:
        assert [(tool.name, tool.limit, tool.timeout) for tool in tools.tools.values()] == [("secret", 3, 99)]
        assert tools.call("secret") == ("tide", False)
    Path("servers.json").write_text(json.dumps({"mcpServers": {"far": {"url": URL, "auth_token": "t"}}}))
    assert read_tool_file(file).entries[0].servers == {
        "far": {"url": URL, "type": "sse", "headers": {"Authorization": "Bearer t"}}
    }


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("mine.py:add", "rl_config.tools"),
        ({"class_name": "Mine"}, "module.Class"),
        ({"class_name": "nowhere.Mine"}, "no module 'nowhere'"),
        ({"class_name": "json.loads"}, "subclass of BaseTool"),
        ({"class_name": RETOOL}, r"tools\.0\.config: at sandbox_fusion_url: Field required"),
        (sandbox_entry("localhost:80"), "sandbox_fusion_url"),
        (sandbox_entry("${oc.env:NO_SUCH_URL}"), "NO_SUCH_URL"),
        (sandbox_entry("${env:URL}"), r"is written \$\{oc.env:NAME\}"),
        (sandbox_entry(URL, rate_limt=3), "rate_limt"),
        (sandbox_entry(URL) | {"tool_schema": schema("run", source="string")}, "the argument `code`"),
        (sandbox_entry(URL) | {"tool_schema": {"name": "run"}}, r"tools\.0\.tool_schema"),
        (sandbox_entry(URL) | {"schema": {}}, r"tools\.0\.schema"),
        ({"class_name": "a.B", "config": {"type": "mcp"}}, "mcp_servers_config_path"),
    ],
)
def test_a_bad_entry_is_refused(entry, words):
    with pytest.raises(UserError, match=words), opened(write_tools(entry)):
        pass


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (SYNC, "no schema"),
        (SYNC.replace("def execute", "def run"), "a method `execute`"),
        (SYNC.replace("def release", "async def release"), "make `execute` async"),
        (ASYNC.replace("parameters, **kwargs", "parameters, agent_data"), "agent_data"),
        ("from verl.tools.sandbox_fusion_tools import SandboxFusionTool", "docs/tool_files.md"),
    ],
)
def test_a_class_that_cannot_work_is_refused_at_the_start(source, words):
    with pytest.raises(UserError, match=words), opened(class_file(source)):
        pass


def test_resuming_compares_what_a_tool_does_and_not_where_it_runs():
    def content(file):
        return list(tool_file_content(file))

    first = content(write_tools(sandbox_entry(URL)))
    assert first == content(write_tools(sandbox_entry(f"{URL}2", rate_limit=1), file="moved/tools.yaml"))
    assert first != content(write_tools(sandbox_entry(URL, default_timeout=5)))
    assert first != content(write_tools(sandbox_entry(URL) | {"tool_schema": None}))
    first = content(sync_file(api_key="old"))
    assert first == content(sync_file(SYNC + "# A comment.", api_key="new"))
    assert first != content(sync_file(SYNC.replace(" / ", " * ")))
    assert first != content(sync_file(factor=7))
