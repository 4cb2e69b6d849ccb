"""`msrl plan` with rollout on its own devices, groups in flight, LoRA and a teacher."""

import math
import re

import peft
import pytest
import torch
import transformers

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.hardware import GIB, find_hardware
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.mindspeed.model_blocks import hf_config_from_block
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import adapter_shapes, repeated_factors
from mindspeed_rl_port.memory.disk import disk_needs
from mindspeed_rl_port.memory.estimate import device_count, estimate
from mindspeed_rl_port.memory.weights import count_adapters

FULL, LORA, MOE = "grpo_qwen25_7b_8xH100", "grpo_lora_qwen25_7b_H100", "dapo_qwen3_30b_a3b_16xH100"
APART = ("rl_config.rollout_resource.num_npus=4", "rl_config.max_staleness=1")
BASE_BYTES = 2 * 7.6156e9  # Qwen2.5-7B in bf16


def planned(name, *overrides):
    config = load_config(name, overrides=overrides)
    shapes = {name: shape_of(hf_config_from_block(role)) for name, role in config.roles.items()}
    return config, shapes, estimate(config, shapes, find_hardware(config.run.hardware))


def plan(name, *overrides):
    return main(["plan", "--config-name", name, *overrides])


def test_each_pool_holds_only_its_own(capsys):
    config, _, apart = planned(FULL, *APART)
    assert device_count(config) == 8 + 4
    assert apart.phases["rollout"].keys() == {"sampler", "communicators"}
    assert 0.8 * 79 < (apart.total("rollout") - apart.sampler.graphs) / GIB < 0.8 * 79 + 3
    assert apart.phases["sync"]["sampler"] < BASE_BYTES / 3  # buckets, and no second model
    # Nothing is offloaded, so the actor and the reference, both under TP 2, are always there.
    assert apart.host == 0
    assert apart.phases["update"]["param"] == pytest.approx(BASE_BYTES, rel=0.01)
    assert plan(FULL, *APART) == 0
    assert re.search(
        r"(?s)No effect.* offload.*trainer's 8 .*update.*rollout's 4 .*64 groups.*rollout ",
        capsys.readouterr().out,
    )


def test_the_built_in_samplers_cache_grows_with_its_share_of_the_groups_in_flight():
    def samples(*overrides):
        builtin = ("generate_config.backend=builtin", "generate_config.max_num_seqs=4096")
        return planned(FULL, *builtin, *overrides)[2].sampler.samples

    assert samples() == 32 * 8 / 8
    assert samples("rl_config.max_staleness=3", "rl_config.groups_in_flight=96") == 96 * 8 / 8
    assert samples(*APART) == 64 * 8 / 4


def test_a_checkpoint_holds_twelve_bytes_for_each_token_in_flight(capsys):
    plain, stale = (disk_needs(*planned(LORA, f"rl_config.max_staleness={n}")[:2]) for n in (0, 2))
    assert stale.checkpoint - plain.checkpoint == pytest.approx(64 * 8 * 2048 * 12)
    plan(LORA, "rl_config.max_staleness=2")
    assert "up to 12 MiB is for the groups in flight" in capsys.readouterr().out


def test_lora_has_state_for_as_many_weights_as_peft_trains():
    config, shapes, found = planned(LORA)
    with torch.device("meta"):
        base = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**shapes["actor"].fields))
        model = peft.get_peft_model(base, peft.LoraConfig(r=32, target_modules="all-linear"))
    trained, total = model.get_nb_trainable_parameters()
    update, disk = found.phases["update"], disk_needs(config, shapes)
    assert (update["grad"], update["optimizer"]) == (4 * trained, 12 * trained)
    assert update["param"] == pytest.approx(2 * total, rel=1e-4)
    assert found.sampler.weights == found.host == pytest.approx(2 * total, rel=1e-4)
    assert disk.checkpoint == pytest.approx(12 * trained, rel=0.02)
    assert disk.export == pytest.approx(2 * total, rel=1e-3)
    on_cpu = planned(LORA, "megatron_training.device=cpu")[2]
    assert (on_cpu.host, on_cpu.phases["update"]["sampler"]) == (0, pytest.approx(2 * total, rel=1e-4))


@pytest.mark.parametrize("targets", ["all-linear", "linear_fc1,linear_q_up_proj", "experts.down_proj"])
def test_adapters_of_experts_and_latent_attention_add_up_to_their_tensors(targets):
    config, shapes, _ = planned(
        "grpo_deepseek_r1_671b_A3", f"megatron_training.lora_target_modules={targets}"
    )
    shape, lora = shapes["actor"], config.actor.lora
    sizes = {name: math.prod(size) for name, size in adapter_shapes(shape, targets.split(","), 8).items()}
    repeats = sum(sizes[name] for name in repeated_factors(shape, targets.split(",")))
    assert count_adapters(shape, lora, range(shape.layers), as_sent=True).total == sum(sizes.values())
    assert count_adapters(shape, lora, range(shape.layers)).total == sum(sizes.values()) - repeats


def test_only_a_reference_with_weights_of_its_own_takes_memory():
    own = "rl_config.integrated_mode_config.ref_model_load_path=other"
    shared, second = planned(LORA)[2], planned(LORA, own)[2]
    assert second.total("update") - shared.total("update") == pytest.approx(BASE_BYTES, rel=1e-3)
    assert device_count(planned(LORA, "rl_config.use_integrated_worker=false")[0]) == 1
    longer = planned(LORA, "rl_config.ref_max_packing_token_size=32768")[2]
    assert longer.total("log-probs") > shared.total("log-probs")


def test_a_teacher_adds_its_weights_in_its_own_layout_and_no_training_state():
    teacher = ["teacher_config.load=large", "teacher_config.model=qwen25_32b"]
    teacher += ["teacher_config.tensor_model_parallel_size=8", "rl_config.init_kl_coef=0"]
    config, shapes, found = planned(FULL, *teacher)
    without = planned(FULL, "rl_config.init_kl_coef=0")
    assert found.phases["log-probs"]["param"] == pytest.approx(2 * 32.76e9 / 8, rel=0.01)
    assert found.host - without[2].host == pytest.approx(found.phases["log-probs"]["param"])
    assert found.phases["update"]["grad"] == without[2].phases["update"]["grad"]
    assert disk_needs(config, shapes) == disk_needs(*without[:2])


@pytest.mark.parametrize(
    ("name", "overrides", "proposed"),
    [
        (FULL, [*APART, "megatron_training.hardware=32GiB"], "megatron_training."),
        (
            "grpo_qwen25_32b_A3",
            ["rl_config.rollout_resource.num_npus=1", "generate_config.infer_tensor_parallel_size=1"],
            "rl_config.rollout_resource.num_npus=2",
        ),
        (LORA, ["megatron_training.hardware=40GiB"], "recompute"),
        (
            MOE,
            [
                "megatron_training.hardware=40GiB",
                "teacher_config={load: dense, model: qwen3_32b, expert_model_parallel_size: 1}",
                "teacher_config.moe_tp_extend_ep=false",
            ],
            "teacher_config.",
        ),
    ],
)
def test_proposals_fit(name, overrides, proposed, capsys):
    assert plan(name, *overrides) == 1
    proposals = capsys.readouterr().out.split("This fits")[1:]
    assert any(proposed in proposal for proposal in proposals)
    for proposal in proposals:
        assert plan(name, *overrides, *re.findall(r"\S+=\S+", proposal)) == 0
        assert "reference_resource" not in proposal or name != LORA
        assert "offload" not in proposal or "rollout_resource" not in str(overrides)
