"""A whole run with an environment and a real MCP server, on a tiny model that was taught to call both."""

import json
import shutil
import sys

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import get_json_schema

from tests.oracles.plain_algorithms import replay_on_policy
from tests.support.recorded_run import record, run_config
from tests.support.talking_agents import qwen3_folder

SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("tides")
server.tool("tide")(lambda: "14:10")
server.run()
"""


class Boat:
    def reset(self, **row):
        self.sailed = False

    def sail(self):
        """Sails."""
        self.sailed = True
        return "away"

    def get_reward(self):
        return 10.0 * self.sailed


def taught_to_call(folder):
    """It opens with a call of either tool, and then says anything."""
    shutil.copytree(qwen3_folder(), folder)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    parameters = {"properties": {}, "title": "<lambda>Arguments", "type": "object"}
    tide = {"type": "function", "function": {"name": "tide", "description": "", "parameters": parameters}}
    question, tools = [{"role": "user", "content": "go"}], [tide, get_json_schema(Boat().sail)]
    prompt = tokenizer.apply_chat_template(question, tools, add_generation_prompt=True)["input_ids"]
    calls = [
        f'<tool_call>{{"name":"{name}","arguments":{{}}}}</tool_call><|im_end|>' for name in ("tide", "sail")
    ]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        for ids in map(tokenizer.encode, calls):
            model(
                torch.tensor([prompt + ids]), labels=torch.tensor([[-100] * len(prompt) + ids])
            ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_tools_on_a_real_mcp_server_and_an_environment_train_as_each_turn_alone_would(tmp_path, capsys):
    servers = {"mcpServers": {"tides": {"command": sys.executable, "args": ["-c", SERVER]}}}
    (tmp_path / "servers.json").write_text(json.dumps(servers))
    rl = {
        "multi_turn_enable": True,
        "tool_config_path": str(tmp_path / "servers.json"),
        "environment": f"{__name__}:Boat",
        "max_tool_calls": 1,
        "max_prompt_length": 300,
        "max_total_response_length": 200,
        "n_samples_per_prompt": 8,
    }
    model, run, sampling = taught_to_call(tmp_path / "model"), {"prompt_type": None}, {"max_tokens": 48}
    config = run_config(tmp_path, "ray_grpo", [{"question": "go"}], model, run, rl, sampling)
    replay_on_policy(config, recording := record(config))
    rows = recording.rollouts(1)
    assert "are added to that prompt" in "".join(capsys.readouterr())
    assert recording.metrics[1]["prompt_length/max"] == len(rows[0]["turns"][0]["prompt_ids"])
    results = [
        {message["content"] for message in row["messages"] if message["role"] == "tool"} for row in rows
    ]
    assert {"14:10"} in results and {"away"} in results
    for row, seen in zip(rows, results, strict=True):
        assert len(row["scores"]) == 2 and row["scores"]["environment"] == 10 * ("away" in seen)
        assert row["reward"] == pytest.approx(sum(row["scores"].values()))
    assert not [each for each in psutil.process_iter(["cmdline"]) if SERVER in (each.info["cmdline"] or ())]
