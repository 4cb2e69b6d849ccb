"""Every key of the schema has an effect.

Changing a key must change a resolved value that the working code reads in a real run. Loading, checking,
dumping, estimating and notices do not count as work. When a new key fails here, switch its feature on in one
of the runs below.
"""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest
from transformers import AutoModelForSequenceClassification

from mindspeed_rl_port.agents.dialogue import Dialogue
from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.mindspeed import keys
from mindspeed_rl_port.config.rules.validate import notices, validate
from mindspeed_rl_port.config.schema.block import ModelBlock
from mindspeed_rl_port.config.schema.section import Section
from mindspeed_rl_port.devices import cuda
from mindspeed_rl_port.devices.select import is_here
from mindspeed_rl_port.devices.tracing import trace
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.loops.launch import train
from simulator.cluster import SimulatedCluster
from simulator.tiny_tokenizer import save_tiny_tokenizer
from tests.support.chat_models import call
from tests.support.config_keys import resolved, values_to_try
from tests.support.key_reads import STAND_INS, ReadingWorker, noting_reads, reads_in
from tests.support.paths import FIXTURES
from tests.support.per_rank_writer import write_per_rank
from tests.support.recorded_run import QUESTIONS, policy_folder, run_config
from tests.support.talking_agents import agent_config
from tests.support.tiny import TIMEOUT_S, VOCAB
from tests.support.tool_files import sandbox_entry, write_tools

WITH_ROLES = {"reward_config": {"load": "judge"}, "teacher_config": {"load": "teacher"}}
WITH_LORA = {"actor_config": {"lora_target_modules": "all-linear"}}
# Keys that can only say what holds anyway. The other value is refused.
ONLY_CHECKED = {
    "generate_config.eplb_token_collects": True,
    "generate_config.infer_pipeline_parallel_size": 2,
    "megatron_training.no_pad_to_seq_lengths": False,
    "megatron_training.reset_attention_mask": False,
    "megatron_training.reset_position_ids": False,
    "megatron_training.variable_seq_lengths": False,
}
# Keys that do nothing, as the user is told.
NO_EFFECT = {
    "generate_config.eplb_token_save_path": "counts",
    "megatron_training.attention_mask_type": "general",
}


def on_ascend_with_vllm(folder):
    generate = {
        "backend": "vllm",
        "infer_expert_parallel_size": 2,
        "expert_map_path": str(FIXTURES / "expert_map.json"),
        "sampling_config": {"max_tokens": 4},
    }
    return run_config(
        folder,
        "ray_dapo",
        model=policy_folder(family="qwen3_moe"),
        run={"device": "npu", "moe_aux_loss_coeff": 0.01},
        rl={"filter_groups_enable": True, "overlong_buffer_enable": True, "overlong_buffer": 2}
        | {"clip_higher_enable": True, "epochs": 2, "use_wandb": True, "use_swanlab": True},
        sections={"generate_config": generate},
        cp=2,
        algo="hybrid",
    )


def ppo(folder, **run):
    rows = [{"question": question, "answer": "1"} for question in QUESTIONS]
    run |= {"split": "2,1", "global_batch_size": 2, "lr_decay_style": "cosine"}
    run |= {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}
    rl = {"use_kl_in_reward": True, "kl_ctrl_type": "adaptive", "actor_forward_micro_batch_size": 2}
    rl |= {"max_staleness": 1, "init_kl_coef": 0.01}  # a teacher would leave the KL term off
    run["lora_target_modules"] = "all-linear"
    judge = {"load": str(policy_folder(kind=AutoModelForSequenceClassification, num_labels=1))}
    sections = {"reward_config": judge, "teacher_config": {"load": str(policy_folder(seed=1))}}
    return run_config(folder, "ray_ppo", rows, run=run, rl=rl, sections=sections)


def dpo_from_random_weights(folder, **run):
    rows = [{"prompt": question, "chosen": "yes", "rejected": "no"} for question in QUESTIONS[:2]]
    save_tiny_tokenizer(tokenizer := folder.with_name("tokenizer"))
    run |= {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
    run |= {"num_query_groups": 2, "kv_channels": 16, "padded_vocab_size": VOCAB, "qk_layernorm": True}
    run["ref_model"] = str(write_per_rank(policy_folder(), folder.with_name("per_rank")))
    sections = {"profiler_config": {"integrated": {"profile": True}}}
    return run_config(folder, "dpo", rows, tokenizer, run, sections=sections)


def nothing_to_learn(folder, **run):
    rl = {"filter_groups_enable": True, "verifier_function": ["format"], "init_kl_coef": 0}
    rl["max_empty_iterations"] = 4
    return run_config(folder, "ray_grpo", run={"train_iters": 2} | run, rl=rl)


def with_tools(folder):
    file = write_tools(sandbox_entry("http://127.0.0.1:1"), file=folder / "tools.yaml")  # it is never called
    rl = {"multi_turn_enable": True, "tool_config_path": file, "max_tool_calls": 1}
    sampling = {"stop_token_ids": list(range(300))}  # so that no turn is cut off
    return agent_config(folder, None, rl=rl | {"verifier_function": ["format"]}, sampling=sampling)


def continued(folder):
    first = folder.with_name("nothing_to_learn") / "run"
    return nothing_to_learn(folder, load=str(first), finetune=False, train_iters=3)


def always_calling(dialogue, context, turn, reply=Dialogue.reply):
    """A random model makes no calls. This one is of a tool that does not exist."""
    real = reply(dialogue, context, turn)
    return replace(real, message=real.message | {"tool_calls": [call("absent") | {"id": "1"}]})


@pytest.fixture(scope="module")
def reads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_INS)
        for name in ("wandb", "swanlab"):
            patch.setitem(sys.modules, name, mock.Mock())
        patch.setattr(Dialogue, "reply", always_calling)
        makers = on_ascend_with_vllm, ppo, dpo_from_random_weights, with_tools, nothing_to_learn, continued
        for make in makers:
            config = make(folder / make.__name__)
            on_cpu = config.run.device == "cpu"
            cluster = ForkedCluster(TIMEOUT_S) if on_cpu else SimulatedCluster(config.run.device, TIMEOUT_S)
            with cluster, noting_reads(config):
                train(config, cluster, ReadingWorker)
    # What would cost a run of its own, or what the simulator lacks.
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ), noting_reads(config):
        absent = f"megatron_training.device={'cuda' if is_here('npu') else 'npu'}"
        assert main(["train", "--config-name", f"{config.run.save}/config.yaml", absent]) == 2
        cuda.fused(config.actor)
        patch.setitem(sys.modules, "torch_npu", mock.Mock())
        trace("npu", config.profiler.integrated, folder, "trace")
    # The builder gets a block as a whole. tests/ut/config/test_migration.py tries each of its keys.
    return reads_in(folder) | {f"ModelBlock.{key}" for key in ModelBlock.model_fields}


def changed_fields(before, after):
    for name in type(before).model_fields:
        old, new = getattr(before, name), getattr(after, name)
        if name == "roles":
            for role in old.keys() & new.keys():
                yield from changed_fields(old[role], new[role])
        elif isinstance(old, Section):
            yield from changed_fields(old, new)
        elif old != new and not type(before).model_fields[name].exclude:
            yield f"{type(before).__name__}.{name}"


def fields_that_follow(section, key):
    sections = WITH_ROLES | (WITH_LORA if key in ("lora_r", "lora_alpha") else {})
    base = resolved(section, **sections)
    for value in values_to_try(key):
        with suppress(UserError):
            yield from changed_fields(base, resolved(section, key, value, **sections))


def test_the_working_code_reads_what_each_key_changes(reads):
    idle = {
        f"{section}.{key}"
        for section, fields in keys.FIELDS.items()
        for key in fields - ModelBlock.model_fields.keys()
        if not any(field in reads for field in fields_that_follow(section, key))
    }
    assert idle == {*ONLY_CHECKED, *NO_EFFECT}


def with_key(place, value):
    section, _, key = place.partition(".")
    sections = {
        "megatron_training": {"load": "model", "data_path": "rows.jsonl"},
        "rl_config": {"n_samples_per_prompt": 2},
        "generate_config": {"backend": "vllm"},
    }
    return config_from_dict(sections | {section: sections[section] | {key: value}})


@pytest.mark.parametrize("place", ONLY_CHECKED)
def test_a_key_that_is_only_checked_refuses_its_other_value(place):
    validate(with_key(place, None), require_inputs=False)
    with pytest.raises(UserError, match=place.partition(".")[2]):
        validate(with_key(place, ONLY_CHECKED[place]), require_inputs=False)


@pytest.mark.parametrize("place", NO_EFFECT)
def test_a_key_that_does_nothing_is_named(place):
    assert f"No effect in this run: {place.partition('.')[2]}." in notices(with_key(place, NO_EFFECT[place]))
