import os
import subprocess
import sys

import pytest

from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.devices import environment

A3, H100, PPO = "grpo_qwen25_32b_A3", "grpo_qwen25_7b_8xH100", "ppo_qwen25_32b_A3"


@pytest.fixture
def prepared(monkeypatch):
    def variables(preset, *overrides, **inherited):
        config = load_config(preset, overrides=overrides)
        monkeypatch.setattr(os, "environ", dict(inherited))
        monkeypatch.setattr(environment, "find_spec", lambda name: name == "vllm")
        environment.prepare_environment(config, config.run.device)
        return os.environ

    return variables


def test_nvidia_gets_its_defaults_and_the_users_values_stay(prepared):
    assert prepared(H100, NCCL_DEBUG="INFO") == {
        "NCCL_DEBUG": "INFO",
        "NVIDIA_TF32_OVERRIDE": "0",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    }
    assert prepared(H100, "megatron_training.device=auto")["NCCL_DEBUG"] == "WARN"
    assert prepared(H100, "megatron_training.device=cpu") == {}


@pytest.mark.parametrize(
    ("minutes", "connect", "execute"), [(120, 7200, 7230), (30, 1830, 1830), (1, 120, 90)]
)
def test_hccl_waits_longer_than_the_controller(prepared, minutes, connect, execute):
    assert prepared(A3, f"megatron_training.hang_timeout_minutes={minutes}") == {
        "HCCL_CONNECT_TIMEOUT": str(connect),
        "HCCL_EXEC_TIMEOUT": str(execute),
    }


def test_the_buffer_key_beats_the_variable(prepared):
    assert prepared(A3, "rl_config.hccl_buffersize=300", HCCL_BUFFSIZE="100")["HCCL_BUFFSIZE"] == "300"


def test_two_processes_on_an_npu_get_ports_of_their_own(prepared):
    ports = {"HCCL_NPU_SOCKET_PORT_RANGE": "auto", "HCCL_HOST_SOCKET_PORT_RANGE": "auto"}
    assert prepared(PPO, "critic_config.tensor_model_parallel_size=2").items() >= ports.items()
    assert not prepared(PPO).keys() & ports.keys()


@pytest.mark.parametrize("name", ["PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_vllm_turns_expandable_segments_off_in_the_users_own_variable(prepared, name):
    given = {name: "expandable_segments:True,page_size:1g"}
    options = {key: value for key, value in prepared(A3, **given).items() if "ALLOC" in key}
    assert options == {name: "expandable_segments:False,page_size:1g"}
    assert prepared(A3, "generate_config.backend=builtin", **given)[name] == given[name]


def test_deterministic_mode_sets_each_vendors_variables(prepared):
    switch = "megatron_training.npu_deterministic=true"
    assert prepared(A3, switch)["HCCL_DETERMINISTIC"] == "true"
    assert prepared(H100, switch, NCCL_ALGO="Tree")["NCCL_ALGO"] == "Ring"


def test_setting_the_variables_needs_no_torch():
    program = "import sys, mindspeed_rl_port.devices.environment; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
