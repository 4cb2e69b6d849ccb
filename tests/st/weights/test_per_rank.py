"""Per-rank Megatron checkpoints as `load`."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.run.setup import describe_roles, load_tokenizer, open_sources
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.weights.opening import describe, open_source
from simulator.tiny_tokenizer import save_tiny_tokenizer
from tests.oracles.plain_algorithms import distribution, language_model
from tests.support.per_rank_writer import (
    after_a_noop_layer,
    grouped,
    mindspeed_latent_attention,
    write_per_rank,
)
from tests.support.recorded_run import policy_folder, record, run_config
from tests.support.tiny import GROUPS, VOCAB, actor_source, make_config, model_folder, running_actor

EXTEND = {"tp": 2, "sp": True, "moe_tp_extend_ep": True}
LAYOUTS = {
    "virtual, no-op, tied": (
        {"family": "qwen2", "num_hidden_layers": 4, "tie_word_embeddings": True},
        {"pp": 2, "num_layers_per_virtual_pipeline_stage": 1, "edits": [after_a_noop_layer]},
    ),
    "split experts": ({"family": "qwen3_moe"}, {"tp": 2, "sp": True}),
    "split grouped experts": ({"family": "qwen3_moe"}, {"tp": 2, "sp": True, "edits": [grouped]}),
    "whole grouped experts": (
        {"family": "deepseek_v3"},
        {"dp": 2, "ep": 2, **EXTEND, "edits": [grouped, mindspeed_latent_attention]}
        | {"args": {"moe_tp_extend_ep": True}},
    ),
    "whole experts": ({"family": "deepseek_v3"}, EXTEND),
    "experts and pipeline": ({"family": "qwen3_moe"}, {"dp": 2, "ep": 2, "pp": 2}),
}


def config_for(checkpoint, model, stage="sft", **run):
    return make_config(checkpoint, stage, {"tokenizer_name_or_path": str(model), **run})


def assert_holds(source, model):
    read = source.reader()
    for name, tensor in load_file(model / "model.safetensors").items():
        assert torch.equal(read(name, ()), tensor), name
        index = (slice(1, len(tensor) - 1), slice(2, None))[: tensor.ndim]
        assert torch.equal(read(name, index), tensor[index]), name


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_per_rank(policy_folder(), tmp_path_factory.mktemp("saved"), tp=2, pp=2)


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def test_tp2_pp2_gives_transformers_log_probs(saved):
    samples = ragged_batch(GROUPS, VOCAB)
    with running_actor(config_for(saved, policy_folder())) as actor:
        ours = np.concatenate(actor.infer(samples))
    model = language_model(policy_folder()).requires_grad_(False)
    plain = np.concatenate([distribution(model, s.prompt.tolist(), s.response.tolist())[0] for s in samples])
    print(f"worst error {np.abs(ours - plain).max():.1e}")
    assert np.abs(ours - plain).max() < 1e-5


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_tensor_comes_back_bit_for_bit(name, tmp_path):
    model = model_folder(**LAYOUTS[name][0])
    write_per_rank(model, tmp_path, **LAYOUTS[name][1])
    assert_holds(actor_source(config_for(tmp_path, model)), model)


def test_the_block_stands_in_for_a_missing_or_other_config_json(saved, tmp_path):
    save_tiny_tokenizer(tmp_path)
    block = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
    block |= {"num_query_groups": 2, "kv_channels": 16, "padded_vocab_size": VOCAB, "qk_layernorm": True}
    for tokenizer in (tmp_path, model_folder(hidden_size=64)):
        config = config_for(saved, tokenizer, untie_embeddings_and_output_weights=True, **block)
        assert_holds(actor_source(config), policy_folder())


def test_load_equal_to_save_trains_and_resumes_with_the_first_reference(copy, tmp_path):
    theirs = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    for iterations in (1, 2):
        run = {"tokenizer_name_or_path": str(policy_folder()), "train_iters": iterations, "finetune": False}
        metrics = record(run_config(tmp_path, "ray_grpo", model=copy, run=run)).metrics
    assert metrics[1]["actor/kl_loss"] < 1e-8 < 1e-4 < metrics[2]["actor/kl_loss"]
    assert all(path.read_bytes() == content for path, content in theirs.items())


def test_refer_model_iter_picks_the_references_iteration(copy):
    write_per_rank(policy_folder(seed=1), copy, iteration=9)
    config = config_for(copy, policy_folder(), "dpo", ref_model=str(copy), refer_model_iter=7)
    for name, seed in (("actor", 1), ("ref", 0)):
        role = config.roles[name]
        assert_holds(open_source(name, role, describe(name, role)[0], config.run), policy_folder(seed))


def test_with_lora_the_actor_cannot_stand_in_for_another_iteration(copy):
    write_per_rank(policy_folder(seed=1), copy, iteration=9)

    def opened(iteration):
        keys = {"ref_model": str(copy), "refer_model_iter": iteration, "lora_target_modules": "q_proj"}
        config = config_for(copy, policy_folder(), "dpo", **keys)
        assert config.reference_is_actor
        return open_sources(config, describe_roles(config, print), load_tokenizer(config))

    assert_holds(opened(9)["ref"], policy_folder(seed=1))
    with pytest.raises(UserError, match=r"iter_0000007, so it cannot share .*share_backbone=false"):
        opened(7)


def test_a_value_head_is_merged_and_its_bias_named(copy):
    head = torch.arange(32.0)[None]
    for rank, part in enumerate(head.chunk(2, dim=1)):
        path = copy / f"iter_0000007/mp_rank_0{rank}_001/model_optim_rng.pt"
        content = torch.load(path, weights_only=False)
        content["model"] |= {"rm_head.weight": part, "rm_head.bias": torch.tensor([0.5])}
        torch.save(content, path)
    config = config_for(copy, policy_folder())
    role = config.actor
    source = open_source("reward", role, describe("reward", role)[0], config.run)
    assert torch.equal(source.reader()("score.weight", ()), head)
    assert "-0.5" in source.notices[1]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*/mp_rank_01_000", "part of .* is missing"),
        ("*/mp_rank_01_*", "has shape"),
        ("*/mp_rank_*_001", "last pipeline stage is missing"),
        ("*/mp_rank_*_000", "it has 1 layers, and the model has 2"),
        ("iter_*", "no mp_rank_.* for iteration '7'"),
    ],
)
def test_a_missing_part_is_named(copy, pattern, message):
    for folder in list(copy.glob(pattern)):
        shutil.rmtree(folder)
    with pytest.raises(UserError, match=message):
        actor_source(config_for(copy, policy_folder()))


def test_a_cut_file_is_named(copy):
    os.truncate(copy / "iter_0000007/mp_rank_01_001/model_optim_rng.pt", 5000)
    with pytest.raises(UserError, match=r"mp_rank_01_001.* cannot be read"):
        actor_source(config_for(copy, policy_folder()))
