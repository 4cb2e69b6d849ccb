import json
import os

import pytest
import yaml

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.devices.vllm_platform import vllm_options
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout import backend
from mindspeed_rl_port.rollout.vllm_engine import environment_for_vllm

WIDE = {"backend": "vllm", "infer_tensor_parallel_size": 2, "infer_expert_parallel_size": 2}


def build(rl=(), **generate):
    rl = {"actor_resource": {"num_npus": 8}, **dict(rl)}
    return config_from_dict({"rl_config": rl, "generate_config": generate})


def choose(monkeypatch, installed, device, **generate):
    monkeypatch.setattr(backend, "find_spec", lambda name: name in installed.split() or None)
    config, line = backend.choose_backend(build(**generate), device)
    return config.generate.backend, line


@pytest.mark.parametrize(
    ("installed", "device", "keys", "taken", "said"),
    [
        ("vllm", "cuda", {"infer_tensor_parallel_size": 4}, "vllm", "vLLM, 2 engine(s) of TP 4"),
        ("vllm vllm_ascend", "npu", {}, "vllm", "vLLM, 8 engine(s)"),
        ("vllm", "npu", {}, "builtin", "since vllm_ascend is not installed"),
        ("", "cuda", {"enforce_eager": False}, "builtin", "No effect on it: enforce_eager."),
        ("vllm", "cpu", {}, "builtin", "the built-in sampler"),
        ("vllm", "cuda", {"backend": "builtin"}, "builtin", "the built-in sampler"),
    ],
)
def test_the_choice_is_said(monkeypatch, installed, device, keys, taken, said):
    chosen, line = choose(monkeypatch, installed, device, **keys)
    assert chosen == taken and said in line


def test_vllm_by_name_must_be_installed(monkeypatch):
    with pytest.raises(UserError, match="but vllm is not installed"):
        choose(monkeypatch, "", "cuda", backend="vllm")


@pytest.mark.parametrize(
    ("device", "content", "problem"),
    [
        ("npu", None, "cannot be read: No such file"),
        ("npu", "{", "not an expert placement"),
        ("npu", '{"moe_layer_count": 58, "layer_list": []}', "not an expert placement"),
        ("npu", '{"ep_size": 8, "target": {"num_redundant_experts": 8}}', "on 8 ranks, but .* is 4"),
        ("cuda", "{}", "are vllm-ascend's"),
    ],
)
def test_a_bad_expert_map_is_caught_by_the_choice(monkeypatch, tmp_path, device, content, problem):
    if content:
        (tmp_path / "map.json").write_text(content)
    with pytest.raises(UserError, match=problem):
        choose(monkeypatch, "vllm vllm_ascend", device, **WIDE, expert_map_path=str(tmp_path / "map.json"))


def test_a_collected_expert_map_can_be_given_to_the_next_run(tmp_path):
    path = tmp_path / "expert_map.json"
    settings = build(**WIDE, eplb_token_collects=True, eplb_token_save_path=str(tmp_path)).generate
    collecting = vllm_options("npu", settings)
    assert collecting["enable_eplb"] and collecting["enable_sleep_mode"]
    assert collecting["additional_config"] == {
        "weight_nz_mode": 0,
        "eplb_config": {"mode": "dynamic", "expert_placement_path": str(path)},
    }
    path.write_text(json.dumps({"version": 1, "ep_size": 4, "target": {"num_redundant_experts": 4}}))
    fixed = vllm_options("npu", build(**WIDE, expert_map_path=str(path)).generate)
    assert fixed["enable_eplb"] and fixed["eplb_config"] == {"num_redundant_experts": 4}
    assert fixed["additional_config"]["eplb_config"] == {"mode": "static", "expert_placement_path": str(path)}


def test_ascend_can_sleep_whatever_the_allocator_was_told(monkeypatch):
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True,page_size:1g")
    variables = environment_for_vllm(build(**WIDE), None, "npu", rank=7)
    assert variables["PYTORCH_NPU_ALLOC_CONF"] == "page_size:1g,expandable_segments:False"
    assert (variables["RANK"], variables["VLLM_NO_USAGE_STATS"]) == ("3", "1")


def test_the_runtime_environment_leaves_out_what_we_derive(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert runtime_environment(build()) == ({}, [])
    os.makedirs("configs/envs")
    given = {"HCCL_BUFFSIZE": 256, "A": True, "UNSET": None, "VLLM_VERSION": "0.11.0", "VLLM_DP_SIZE": "8"}
    (tmp_path / "configs/envs/runtime_env.yaml").write_text(yaml.dump({"env_vars": given}))
    variables, (notice,) = runtime_environment(build())
    assert variables == {"HCCL_BUFFSIZE": "256", "A": "true"}
    assert notice.endswith("VLLM_DP_SIZE, VLLM_VERSION.")


@pytest.mark.parametrize(
    ("content", "problem"),
    [(None, "is not a file"), ("A: 1", "only `env_vars:`"), ("env_vars: {A: [1]}", "env_vars.A should be")],
)
def test_a_bad_runtime_environment_is_refused(tmp_path, content, problem):
    if content:
        (tmp_path / "env.yaml").write_text(content)
    with pytest.raises(UserError, match=problem):
        runtime_environment(build({"runtime_env_path": str(tmp_path / "env.yaml")}))
