"""The built-in sandbox and search tools, against mock services on loopback."""

import json
import socket

import pytest

from mindspeed_rl_port.agents.failures import EpisodeError
from mindspeed_rl_port.agents.tools import service
from simulator.services import retrieve_from, run_code, serving
from tests.support.tool_files import opened, sandbox_entry, write_tools

SANDBOX = "mindspeed_rl.tools.sandbox_fusion_tool.SandboxFusionTool"
FINE = {"status": "Success", "run_result": {"status": "Finished", "stdout": "ok", "stderr": ""}}


@pytest.fixture(autouse=True)
def in_a_folder_without_pauses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(service, "PAUSE_SECONDS", 0)


def search_entry(url, **settings):
    config = {"retrieval_service_url": f"{url}/retrieve", **settings}
    return {"class_name": "mindspeed_rl.tools.search_tool.SearchTool", "config": config}


def test_the_sandbox_gets_the_files_settings_whatever_the_model_asks_for():
    code = "import sys; print('out'); print('err', file=sys.stderr)\n1 + 1"
    with serving(run_code) as mock, opened(write_tools(sandbox_entry(mock.url, SANDBOX))) as tools:
        assert tools.call("run", code=code, timeout=9999, language="bash") == ("out\nerr\n", False)
        assert tools.call("run", code=5) == ("Error: `code` must be a string.", True)
    limits = {"compile_timeout": 30, "run_timeout": 30, "memory_limit_MB": 512}
    assert mock.requests == [
        {"code": code, "language": "python", **limits, "stdin": None, "files": {}, "fetch_files": []}
    ]


def test_retool_prints_a_closing_expression_and_breaks_no_other_code():
    outputs = {
        "x = 6\nx * 7\n\n": "42\n",
        "Try this: ```python\n2 ** 5\n```\nor ```python\n0\n```": "32\n",
        "print(1)\nx = 2": "1\n",
        "for i in range(2):\n    print(i)": "0\n1\n",
        "printed = 3\nprinted  # the result": "3\n",
        "sum([1,\n     2])": "3\n",
        "海 = '海'; len(海), 2": "1 2\n",
        "print(\n  7\n)": "7\n",
        "len('```python 1```')": "14\n",
        "": "",
    }
    with serving(run_code) as mock, opened(write_tools(sandbox_entry(mock.url))) as tools:
        results = tools.call_all([("run", {"code": code}) for code in outputs])
    assert results == [(output, False) for output in outputs.values()]


def test_the_codes_own_faults_go_back_to_the_model():
    with serving(run_code) as mock, opened(write_tools(sandbox_entry(mock.url))) as tools:
        for code, words in {
            "1 / 0": "ZeroDivisionError",
            "1 +": "SyntaxError",
            "exit(3)": "status 3",
        }.items():
            text, is_error = tools.call("run", code=code)
            assert is_error and words in text
    with (
        serving(run_code) as mock,
        opened(write_tools(sandbox_entry(mock.url, default_timeout=0.1))) as tools,
    ):
        assert tools.call("run", code="while True: pass") == (
            "Error: the code was stopped after 0.1 seconds.",
            True,
        )


@pytest.mark.parametrize(
    ("reply", "status", "attempts", "words"),
    [
        (FINE, 504, 3, "status 504"),
        (FINE, 404, 1, "status 404"),
        ({"status": "SandboxError", "message": "no disk"}, None, 1, "no disk"),
        ({"status": "Failed", "run_result": {"status": "Error"}}, None, 1, "could not run"),
        ({"detail": "hello"}, None, 1, "could not run"),
        ("<html>", None, 1, "another form"),
    ],
)
def test_a_broken_sandbox_fails_the_episode(reply, status, attempts, words):
    with serving(lambda _: reply, refused_share=bool(status)) as mock:
        mock.refusal = status
        with opened(write_tools(sandbox_entry(mock.url))) as tools, pytest.raises(EpisodeError, match=words):
            tools.call("run", code="1")
    assert mock.calls == attempts


def test_a_dead_service_fails_the_episode_without_showing_its_secret():
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        file = write_tools(sandbox_entry(f"http://me:hush@127.0.0.1:{unserved.getsockname()[1]}/hush"))
        with opened(file) as tools, pytest.raises(EpisodeError, match="cannot be reached") as failure:
            tools.call("run", code="1")
    assert "hush" not in str(failure.value)


def test_a_silent_service_fails_the_episode():
    with serving(retrieve_from([]), seconds=1) as mock:
        file = write_tools(search_entry(mock.url, timeout=0.02))
        with opened(file) as tools, pytest.raises(EpisodeError, match=r"no answer in 0\.02 s.* 10 attempts"):
            tools.call("search", query_list=["a"])


def test_each_tool_has_its_own_limit():
    with serving(lambda _: FINE, 0.1) as sandbox, serving(retrieve_from([]), 0.1) as search:
        limited = sandbox_entry(sandbox.url, rate_limit=2)
        unlimited = search_entry(search.url, enable_global_rate_limit=False, rate_limit=1, num_workers=5)
        with opened(write_tools(limited, unlimited)) as tools:
            results = tools.call_all([("run", {"code": "1"}), ("search", {"query_list": ["a"]})] * 8)
    assert not any(result.is_error for result in results)
    assert sandbox.most_in_flight == 2 < search.most_in_flight <= 5


def test_search_writes_passages_unescaped_and_outlasts_refusals():
    documents = ["海\nThe sea.\nIt is wide.", "Port\nBy the sea.", "Tide\nThe sea rises.", "Hill"]
    with serving(retrieve_from(documents), refused_share=0.5, seed=1) as mock:
        mock.refusal = 503
        with opened(write_tools(search_entry(mock.url, topk=2))) as tools:
            text, is_error = tools.call("search", query_list=["sea", "Hill"])
            assert mock.requests[-1] == {"queries": ["sea", "Hill"], "topk": 2, "return_scores": True}
            assert tools.call("search", query_list=["moon"]).text == '{"result": "No search results found."}'
            calls = mock.calls
            assert all(tools.call("search", query_list=bad).is_error for bad in ("sea", [], [1], None))
    assert mock.refused and mock.calls == calls and not is_error and "海" in text
    assert json.loads(text)["result"] == (
        "Doc 1 (Title: 海)\nThe sea.\nIt is wide.\n\nDoc 2 (Title: Port)\nBy the sea."
        "\n---\nDoc 1 (Title: Hill)"
    )
