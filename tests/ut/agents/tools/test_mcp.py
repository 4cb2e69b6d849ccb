"""Tools on a real MCP server. The policy is a scripted stand-in."""

import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from mindspeed_rl_port.agents.failures import EpisodeError
from mindspeed_rl_port.agents.tools import mcp
from mindspeed_rl_port.agents.tools.loop import ToolLoop
from mindspeed_rl_port.errors import UserError
from tests.support.loading import data_config
from tests.support.processes import survivors
from tests.support.tool_loop import PATIENCE_SECONDS, results_of

SERVER = str(Path(__file__).parents[3] / "support" / "mcp_server.py")
STDIO = {"command": sys.executable, "args": [SERVER]}
DIVIDE = ("divide", {"a": 1, "b": 2})


@contextmanager
def loop_over(entry, notes=None, **rl):
    note = ([] if notes is None else notes).append
    with ExitStack() as cleanup:
        tools = mcp.mcp_tools({"mine": entry, "off": {"command": "false", "disabled": True}}, cleanup, note)
        yield (
            ToolLoop(data_config("rows.jsonl", rl={"tools": ["unused:name"], **rl}), tools, None, note),
            tools,
        )


def process_ids(agent):
    return list(map(int, results_of(agent, ("processes", {}))[0].split()))


@contextmanager
def listening(transport, port):
    with subprocess.Popen([sys.executable, SERVER, transport, str(port)]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield
        finally:
            server.kill()


def test_a_stdio_server_gives_results_and_errors_and_is_started_again_after_it_dies(monkeypatch):
    monkeypatch.setenv("SECRET", "it's $HOME")
    entry, notes = STDIO | {"env": {"KEY": "${SECRET}"}, "autoApprove": []}, []
    with loop_over(entry, notes) as (agent, tools):
        schema = tools[0].schema["function"]
        assert (schema["name"], schema["description"]) == ("divide", "Divides a by b.")
        assert schema["parameters"]["required"] == ["a", "b"]
        half, by_zero, missing, unsendable, key, picture = results_of(
            agent,
            DIVIDE,
            ("divide", {"a": 1, "b": 0}),
            ("divide", {"a": 1}),
            ("variable", {"name": "\ud83d"}),
            ("variable", {"name": "KEY"}),
            ("picture", {}),
        )
        assert (half, key, picture) == ("0.5", "it's $HOME", "A dot:\n[image left out]")
        assert "b is zero" in by_zero and "required" in missing and unsendable.startswith("Error")
        first = process_ids(agent)
        with pytest.raises(EpisodeError, match=r"outage: .*the MCP server 'mine'.*out of luck"):
            results_of(agent, ("crash", {}))
        assert results_of(agent, *[DIVIDE] * 8) == ["0.5"] * 8
        second = process_ids(agent)
        assert first[0] != second[0] and not survivors(first)
    assert not survivors(second)
    assert "ignoring autoApprove" in notes[0] and any("returns image content" in note for note in notes)


@pytest.mark.slow
def test_a_stdio_server_that_hangs_is_replaced(monkeypatch):
    with loop_over(STDIO) as (agent, tools):
        frozen = process_ids(agent)
        hasty = ToolLoop(
            data_config("rows.jsonl", rl={"tools": ["a:b"], "tool_timeout": 0.5}), tools, None, print
        )
        with monkeypatch.context() as patch:
            patch.setattr(mcp, "ANSWER_SECONDS", 0.1)
            with pytest.raises(EpisodeError, match="did not answer"):
                results_of(hasty, ("freeze", {}))
            assert not survivors(frozen)
        assert results_of(agent, DIVIDE) == ["0.5"]


def test_a_stdio_server_and_its_child_do_not_outlive_a_controller_that_is_killed():
    program = f"""
import asyncio, contextlib
from mindspeed_rl_port.agents.tools.mcp import mcp_tools

cleanup = contextlib.ExitStack()
tools = {{tool.name: tool for tool in mcp_tools({{"mine": {STDIO}}}, cleanup, print)}}

async def main():
    ids = await tools["processes"].call({{}})
    await asyncio.wait([frozen := asyncio.ensure_future(tools["freeze"].call({{}}))], timeout=0.3)
    print(ids, flush=True)
    await frozen

asyncio.run(main())
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=Path(SERVER).parents[2]
    ) as run:
        pids = list(map(int, run.stdout.readline().split()))
        alive = survivors(pids, patience_s=0)
        run.kill()
    assert len(alive) == 2 and not survivors(pids, PATIENCE_SECONDS)


@pytest.mark.parametrize(
    ("transport", "path"), [("streamable-http", "mcp"), pytest.param("sse", "sse", marks=pytest.mark.slow)]
)
def test_a_server_at_a_url_has_an_outage_while_it_is_down_and_works_once_it_is_back(transport, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    entry = {"url": f"http://127.0.0.1:{port}/{path}", "type": transport, "headers": {"X-Key": "k"}}
    with ExitStack() as cleanup:
        with listening(transport, port):
            agent, _ = cleanup.enter_context(loop_over(entry))
            half, by_zero = results_of(agent, DIVIDE, ("divide", {"a": 1, "b": 0}))
            assert half == "0.5" and "b is zero" in by_zero
        for _ in range(2):  # on the old connection, and in making a new one
            with pytest.raises(EpisodeError, match=r"outage: .*the MCP server 'mine'"):
                results_of(agent, DIVIDE)
        with listening(transport, port):
            assert results_of(agent, DIVIDE) == ["0.5"]
            cleanup.close()


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({}, "mcpServers.mine needs either a `command`"),
        ({"command": "a", "type": "sse"}, "mcpServers.mine needs either a `command`"),
        ({"command": "a", "transport": "sse"}, "mcpServers.mine needs either a `command`"),
        ({"command": "a", "args": "b"}, "mcpServers.mine.args: Input should be a valid list"),
        ({"command": "a", "env": {"KEY": "${NOT_SET_HERE}"}}, "variable 'NOT_SET_HERE', which is not set"),
        ({"command": "no-such-program"}, "Cannot list the tools of the MCP server 'mine'.*no-such-program"),
        ({"command": "true", "cwd": "/no/such/folder"}, "Cannot list the tools .*/no/such/folder"),
    ],
)
def test_a_server_that_cannot_start_is_refused_with_the_cause(entry, problem):
    with pytest.raises(UserError, match=problem), loop_over(entry):
        pass


def test_a_variable_in_an_entry_is_named_in_errors_and_its_value_is_not(monkeypatch):
    monkeypatch.setenv("LOGIN", "correct-horse")
    entry = {"command": "sh", "args": ["-c", "echo refused $0 >&2", "${LOGIN}"]}
    with pytest.raises(UserError, match=r"'refused \$\{LOGIN\}'. Check its command"), loop_over(entry):
        pass
