import os

import pytest
import yaml
from transformers import Qwen3MoeConfig

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.devices.vllm_platform import vllm_options
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout import backend
from mindspeed_rl_port.rollout.vllm import environment_for_vllm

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


def test_vllm_on_a_cpu_returns_no_routes_without_its_triton(monkeypatch):
    monkeypatch.setattr("mindspeed_rl_port.devices.vllm_platform.entry_points", lambda **named: [])
    settings = {"backend": "vllm", "rl": {"routing_replay": True}}
    assert choose(monkeypatch, "vllm", "cuda", **settings)[0] == "vllm"
    with pytest.raises(UserError, match=r"routing_replay=true, but on a CPU .* triton-cpu"):
        choose(monkeypatch, "vllm", "cpu", **settings)


@pytest.mark.parametrize(
    ("device", "rows", "largest"),
    [("npu", None, 256), ("cuda", None, 512), ("npu", 100, 100), ("cuda", 3, 3), ("npu", 4096, 512)],
)
def test_graphs_hold_decoding_alone_and_no_more_rows_than_can_run(tmp_path, device, rows, largest):
    settings = build(enforce_eager=False, max_num_seqs=rows).generate
    graphs = vllm_options(device, settings, tmp_path)["compilation_config"]
    assert graphs["cudagraph_mode"] == "FULL_DECODE_ONLY"
    assert max(graphs["cudagraph_capture_sizes"]) == largest
    assert vllm_options("cpu", settings, tmp_path) == {}


def test_vllm_by_name_must_be_installed(monkeypatch):
    with pytest.raises(UserError, match="but vllm is not installed"):
        choose(monkeypatch, "", "cuda", backend="vllm")


@pytest.mark.parametrize(
    ("device", "keys", "problem"),
    [
        ("npu", {"expert_map_path": "no/such/map.json"}, "as an expert map: .*No such file"),
        ("cuda", {"expert_map_path": "map.json"}, "expert_map_path is for vllm-ascend"),
        ("cuda", {"expert_counts_path": "counts"}, "expert_counts_path is for vllm-ascend"),
        ("cuda", {"enable_cpu_binding": True}, "enable_cpu_binding is for vllm-ascend"),
    ],
)
def test_the_choice_refuses_what_the_device_cannot_honour(monkeypatch, device, keys, problem):
    with pytest.raises(UserError, match=problem):
        choose(monkeypatch, "vllm vllm_ascend", device, **WIDE, **keys)


@pytest.mark.parametrize(("keys", "binds"), [({}, False), ({"enable_cpu_binding": True}, True)])
def test_ascend_leaves_the_hosts_cores_alone_unless_asked(tmp_path, keys, binds):
    options = vllm_options("npu", build(**keys).generate, tmp_path)
    assert options["additional_config"] == {"weight_nz_mode": 0, "enable_cpu_binding": binds}


@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_an_accelerator_reloads_in_place_and_reports_no_usage(device):
    variables = environment_for_vllm(build(**WIDE), Qwen3MoeConfig(), device, rank=7)
    assert variables["VLLM_RELOAD_MODE"] == "direct"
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
