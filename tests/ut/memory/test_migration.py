"""MindSpeed-RL's tightest files, cut to what sets their memory, and the overrides in docs/migration.md."""

import re

import pytest
import yaml

from mindspeed_rl_port.commands.main import main
from tests.support.paths import ROOT

PAGE = (ROOT / "docs/migration.md").read_text()
SWITCHES = ("sequence_parallel", "use_distributed_optimizer", "use_fused_rmsnorm", "use_fused_swiglu")
ROLLOUT = {"offload_train_param": True, "offload_train_grad": True, "sampling_config": {"max_tokens": 2048}}


def training(stage, model, prompts, length, tp, pp, **others):
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    batch = {"global_batch_size": prompts, "seq_length": length, "micro_batch_size": 1}
    return {"stage": stage, "model": model, **dict.fromkeys(SWITCHES, True), **sizes, **batch, **others}


FILES = {
    "ppo_qwen25_32b_A3": {
        "megatron_training": training("ray_ppo", "qwen25_32b", 128, 2048, tp=8, pp=1),
        "rl_config": {"n_samples_per_prompt": 8, "max_prompt_length": 2048, "init_kl_coef": 0},
        "generate_config": ROLLOUT
        | {"offload_train_optimizer": True, "infer_tensor_parallel_size": 8, "gpu_memory_utilization": 0.4}
        | {"max_num_seqs": 1024, "max_model_len": 4096, "max_num_batched_tokens": 8192},
    },
    "grpo_deepseek_r1_671b_A2": {
        "megatron_training": training(
            "ray_grpo", "deepseekv3_671b", 384, 8196, tp=4, pp=8, swap_optimizer=True
        ),
        "actor_config": {"expert_model_parallel_size": 8, "moe_tp_extend_ep": True}
        | {"num_layer_list": "7,7,8,8,8,8,8,7"}
        | {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 4},
        "rl_config": {"n_samples_per_prompt": 16, "max_prompt_length": 8196, "init_kl_coef": 0.2}
        | {"use_remove_padding": True, "use_dynamic_bsz": True, "max_packing_token_size": 10240},
        "generate_config": ROLLOUT
        | {"infer_tensor_parallel_size": 4, "infer_expert_parallel_size": 16, "gpu_memory_utilization": 0.75}
        | {"max_num_seqs": 96, "max_model_len": 10240, "max_num_batched_tokens": 1024},
    },
    "dpo_qwen3_30b_a3b_A3": {
        "megatron_training": training("dpo", "qwen3_30b_a3b", 64, 4096, tp=2, pp=8, moe_grouped_gemm=True),
        "actor_config": {"moe_aux_loss_coeff": 0.001},
    },
}


def plan(folder, name, devices, hardware, *overrides):
    (folder / "theirs.yaml").write_text(yaml.safe_dump(FILES[name]))
    place = [f"megatron_training.hardware={hardware}", f"rl_config.actor_resource.num_npus={devices}"]
    return main(["plan", "--config-dir", str(folder), "--config-name", "theirs", *place, *overrides])


def test_ppo_fits_as_it_is(tmp_path):
    assert plan(tmp_path, "ppo_qwen25_32b_A3", 32, "A3") == 0


@pytest.mark.parametrize("name", ["grpo_deepseek_r1_671b_A2", "dpo_qwen3_30b_a3b_A3"])
def test_the_documented_override_fits_with_the_documented_figures(tmp_path, capsys, name):
    row = re.search(rf"^\| `{name}` \| (\d+) (\w+) \| (\S+) \| `(\S+)` \| (\S+) \|$", PAGE, re.M)
    devices, hardware, before, override, after = row.groups()
    for overrides, status, figure in (([], int(float(before) > 58.9), before), ([override], 0, after)):
        assert plan(tmp_path, name, devices, hardware, *overrides) == status
        assert re.search(r"^  update .* (\S+)$", capsys.readouterr().out, re.M)[1] == figure
