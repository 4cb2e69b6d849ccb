"""`msrl plan`, and the presets as far as they can be tested without training."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.files import PRESETS
from mindspeed_rl_port.config.hardware import GIB, find_hardware
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.mindspeed.model_blocks import hf_config_from_block
from mindspeed_rl_port.config.rules.validate import notices
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.estimate import estimate
from mindspeed_rl_port.memory.weights import count_weights
from tests.support.paths import ROOT

NAMES = sorted(path.stem for path in PRESETS.glob("*.yaml") if not path.stem.endswith("_cpu"))


def plan(name, *overrides):
    return main(["plan", "--config-name", name, *overrides])


def shapes_of(config):
    return {name: shape_of(hf_config_from_block(role)) for name, role in config.roles.items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_preset_is_valid_complete_and_fits(name, capsys):
    config = load_config(name)
    assert (main(["check", "--config-name", name]), plan(name)) == (0, 0)
    assert f"Memory: fits {config.run.hardware}" in capsys.readouterr().out
    assert notices(config) == []
    assert config.run.hardware in name and config.run.save == f"runs/{name}"
    assert config.rl.share_prompt and config.batch_limits("update").max_tokens
    assert f"`{name}`" in (ROOT / "docs/presets.md").read_text()


@pytest.mark.parametrize(
    ("name", "billions"),
    [("grpo_qwen25_7b_A3", 7.62), ("dpo_qwen3_30b_a3b_A3", 30.53), ("grpo_deepseek_r1_671b_A3", 671.03)],
)
def test_weights_add_up_to_the_published_size(name, billions):
    shape = shapes_of(load_config(name))["actor"]
    assert round(count_weights(shape, range(shape.layers), tables=2).total / 1e9, 2) == billions


@pytest.mark.parametrize(("name", "saves"), [("grpo_qwen25_7b_A3", True), ("grpo_qwen25_7b_8xH100", False)])
def test_fused_swiglu_saves_memory_only_where_the_device_has_it(name, saves):
    configs = (
        load_config(name, overrides=[f"megatron_training.use_fused_swiglu={on}"]) for on in ("true", "false")
    )
    fused, plain = (estimate(config, shapes_of(config), None).total("update") for config in configs)
    assert (fused < plain) == saves


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("grpo_qwen25_32b_A3", "megatron_training.hardware=32GB"),
        ("grpo_qwen25_7b_8xH100", "megatron_training.hardware=24GiB"),
        ("dapo_qwen3_30b_a3b_A3", "generate_config.infer_expert_parallel_size=1"),
        ("ppo_qwen25_32b_A3", "megatron_training.tensor_model_parallel_size=2"),
        ("dpo_qwen3_30b_a3b_A3", "megatron_training.hardware=8"),
    ],
)
def test_every_proposal_fits(name, override, capsys):
    assert plan(name, override) == 1
    verdict, *proposals = capsys.readouterr().out.split("This fits")
    assert "does not fit" in verdict and proposals
    for proposal in proposals:
        assert plan(name, override, *re.findall(r"\S+=\S+", proposal)) == 0


LONG = ["generate_config.sampling_config.max_tokens=30720", "rl_config.max_packing_token_size=32768"]


def proposals_for(capsys, name, *overrides):
    """Each proposal's text, and the config that it leads to."""
    assert plan(name, *overrides) == 1
    texts = capsys.readouterr().out.split("This fits")[1:]
    return [
        (text, load_config(name, overrides=[*overrides, *re.findall(r"\S+=\S+", text)])) for text in texts
    ]


def test_proposals_leave_cache_for_many_long_samples_and_show_it(capsys):
    narrow = ["grpo_qwen25_32b_16xH100", *LONG, "generate_config.infer_tensor_parallel_size=2"]
    plan(*narrow)
    assert "That is few" in capsys.readouterr().out.partition("This fits")[0]
    for text, config in proposals_for(capsys, *narrow):
        # Qwen2.5-32B: 64 layers, 8 KV heads of 128, and 61 GiB of weights.
        tp, sample = (
            config.generate.infer_tensor_parallel_size,
            64 * 2 * 8 * 128 * 2 * config.max_sample_tokens,
        )
        most = (0.8 * 79 * tp - 61) * GIB / sample
        assert 16 <= 0.85 * most <= int(re.search(r"cache holds (\d+) ", text)[1]) <= most


def test_if_only_rollout_is_too_large_the_first_proposal_keeps_the_training_layout(capsys):
    (text, config), *_ = proposals_for(
        capsys, "grpo_qwen25_32b_A3", "generate_config.gpu_memory_utilization=0.95"
    )
    assert "megatron_training." not in text and config.generate.gpu_memory_utilization < 0.95


def test_proposals_keep_experts_on_one_node_and_show_what_leaves_it(capsys):
    tight = ["dapo_qwen3_30b_a3b_16xH100", *LONG, "megatron_training.pipeline_model_parallel_size=1"]
    for text, config in proposals_for(capsys, *tight):
        assert (
            config.actor.layout.tensor_model_parallel_size * config.actor.layout.expert_model_parallel_size
            <= 8
        )
        assert "Traffic across nodes in every layer: none" in text
    wide = ["megatron_training.expert_model_parallel_size=4", "megatron_training.context_parallel_size=4"]
    plan(*tight, *wide, "generate_config.infer_expert_parallel_size=8")
    assert "CP over 2 nodes, experts over 2 nodes, vLLM's experts over 2 nodes." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ([], 3),
        (["keep_checkpoints=5"], 6),
        (["eval_interval=10"], 4),
        (["train_iters=2"], 2),
        (["save_interval_minutes=0"], 1),
        (["save_interval_minutes=0", "train_iters=20", "save_interval=10"], 2),
    ],
)
def test_the_plan_counts_the_checkpoints_on_disk_at_once(capsys, overrides, count):
    """671.03 billion weights, at 12 bytes each in a checkpoint and 2 in the export."""
    plan("grpo_deepseek_r1_671b_A3", *(f"megatron_training.{override}" for override in overrides))
    line = re.search(r"Disk: up to (\S+) GiB, for (\d+) checkpoint", capsys.readouterr().out)
    assert int(line[2]) == count
    expected = 671.03e9 * (12 * count + 2 * (count == 1 or "train_iters" in str(overrides))) / GIB
    assert float(line[1].replace(",", "")) == pytest.approx(expected, rel=1e-4)


def test_the_presets_with_long_answers_say_how_to_stop_waiting_for_them(tmp_path):
    names = [name for name in NAMES if load_config(name).generate.sampling_config.max_tokens >= 8192]
    assert names
    for name in names:
        text = (PRESETS / f"{name}.yaml").read_text()
        (tmp_path / "mine.yaml").write_text(text.replace("# max_staleness:", "max_staleness:"))
        assert load_config("mine", tmp_path).rl.max_staleness == 2
        assert plan(str(tmp_path / "mine.yaml")) == 0


def test_offloading_moves_the_state_to_the_host():
    kept = [f"generate_config.offload_train_{part}=false" for part in ("param", "grad", "optimizer")]
    offloaded, resident = (
        estimate(config, shapes_of(config), find_hardware("A3"))
        for config in (load_config("dapo_qwen25_32b_A3", overrides=overrides) for overrides in ([], kept))
    )
    state = resident.phases["rollout"]
    assert offloaded.phases["rollout"] == {"sampler": 0.8 * 64 * GIB, "communicators": state["communicators"]}
    assert (resident.host, offloaded.host) == (0, pytest.approx(state["param"] + state["optimizer"]))
    assert state["grad"] == pytest.approx(32.76e9 / 8 * 4, rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "bytes_a_weight"),
    [
        ([], 12),
        (["megatron_training.use_distributed_optimizer=false"], 12),
        (["megatron_training.no_save_optim=true"], 2),
        (["megatron_training.async_save=false"], 0),
    ],
)
def test_the_hosts_hold_one_copy_of_a_checkpoint_between_them(overrides, bytes_a_weight):
    config = load_config("grpo_qwen25_7b_8xH100", overrides=overrides)
    found = estimate(config, shapes_of(config), find_hardware("H100"))
    assert 8 * found.saving == pytest.approx(7.616e9 * bytes_a_weight, rel=0.001)


def test_with_no_block_the_sizes_come_from_config_json(tmp_path, capsys):
    fields = hf_config_from_block(load_config("grpo_qwen25_7b_A3").actor)
    overrides = ["grpo_smollm2_135m_cpu", f"megatron_training.load={tmp_path}"]
    assert plan(*overrides) == 2
    assert "Select a model block" in capsys.readouterr().err
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert plan(*overrides) == 0
    assert "It fits: none" in capsys.readouterr().out
    assert plan(*overrides, "megatron_training.hardware=B9") == 2
    assert "A2, A3, A100, H100, H200, or a size" in capsys.readouterr().err


def run_without(modules, *arguments):
    script = (
        "import sys; from mindspeed_rl_port.commands.main import main; status = main();"
        f"assert not {modules} & set(sys.modules); sys.exit(status)"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True
    )


def test_plan_imports_no_torch():
    result = run_without(
        {"torch", "numpy", "transformers"}, "plan", "--config-name", "grpo_deepseek_r1_671b_A3"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(find_spec("torch_npu") is not None, reason="this machine may have the devices")
def test_a_preset_without_its_devices_says_so_before_the_slow_imports(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    slow = {"transformers", "megatron", "huggingface_hub", "ray"}
    result = run_without(slow, "train", "--config-name", "grpo_qwen25_32b_A3")
    assert result.returncode == 2, result.stderr
    assert "needs 16 Ascend device(s) (A3, 1 node(s))" in result.stderr
    assert "--config-name grpo_smollm2_135m_cpu" in result.stderr


def test_too_few_devices_are_refused_before_any_download(monkeypatch, capsys):
    monkeypatch.setattr("mindspeed_rl_port.devices.cuda.why_absent", lambda: None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert main(["train", "--config-name", "grpo_qwen25_32b_16xH100"]) == 2
    assert "needs 16 NVIDIA device(s) (H100, 2 node(s)), but this machine has 1" in capsys.readouterr().err
