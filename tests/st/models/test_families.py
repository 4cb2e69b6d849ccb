"""Each model family: its layouts, its weights in and out, its routing and its published shapes."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.algorithms.losses import sft_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.config.groups import parallel_sizes
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.mindspeed.model_blocks import hf_config_from_block
from mindspeed_rl_port.config.rules.validate import notices
from mindspeed_rl_port.devices.cpu import patch_for_cpu
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.models.architecture import published_tensors, read_architecture
from mindspeed_rl_port.models.builder import build_chunks
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.verify.errors import gradient_errors
from simulator.tiny_tokenizer import save_tiny_tokenizer
from tests.oracles.plain_algorithms import distribution, language_model
from tests.support.recorded_run import policy_folder, record, run_config
from tests.support.tiny import (
    FAMILIES,
    VOCAB,
    actor_source,
    assert_matches,
    make_config,
    model_folder,
    running_actor,
    tiny_fields,
)

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 16}


def tensors_in(folder):
    return {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def imported_and_exported(tmp_path, folder, **sizes):
    record(run_config(tmp_path, "sft", model=folder, run={"train_iters": 0}, **sizes))
    return tmp_path / "run" / "hf"


def assert_identical(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].dtype == tensor.dtype and torch.equal(ours[name], tensor), name


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("ep", [1, 2])
def test_whole_experts_spread_over_tensor_ranks(family, ep):
    """The norm and the clipped update count each expert once."""
    assert_matches(model_folder(family), dp=ep, tp=2, sp=True, ep=ep, moe_tp_extend_ep=True)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("deepseek_v3", {"norm_topk_prob": False, "q_lora_rank": None, "n_shared_experts": 2}),
        ("deepseek_v3", {"q_lora_rank": 7, "kv_lora_rank": 9, "first_k_dense_replace": 0}),
    ],
    ids=["dense-layer", "no-query-latent", "odd-latents"],
)
def test_variants_of_a_family(family, changes):
    assert_matches(model_folder(family, **changes), tp=2, sp=True)


@pytest.mark.parametrize("sizes", [{}, {"tp": 2, "sp": True, "pp": 2}], ids=["one-rank", "tp2-sp-pp2"])
def test_the_pad_tokens_lookup_has_no_gradient(sizes):
    folder = model_folder("llama", pad_token_id=2, tie_word_embeddings=True)
    assert_matches(folder, updates=1, highest_id=6, **sizes)


@pytest.mark.parametrize("rope", [LLAMA3, YARN], ids=["llama3", "yarn"])
def test_rope_scaling_reaches_the_model(rope):
    assert_matches(model_folder("llama", rope_parameters=rope), [(48, [16, 3])], updates=1, cp=2)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_parameters": {"rope_type": "unheard_of"}}, "rope_type='unheard_of'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_hidden_layers": 1, "layer_types": None}, "model.layers.1."),
        ({"intermediate_size": 50}, "mlp.gate_proj.weight has shape"),
    ],
)
def test_what_we_would_get_wrong_is_refused_by_name(tmp_path, fields, named):
    file = shutil.copytree(model_folder(), tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    with pytest.raises(UserError, match=named):
        actor_source(make_config(file.parent))


@pytest.mark.parametrize("family", FAMILIES)
def test_grpo_end_to_end(tmp_path, family):
    """The sampler agrees with the trainer after updates, which it can only if it got their weights."""
    sizes = {"dp": 2, "ep": 2} if shape_of(tiny_fields(family)).experts else {}
    folder = policy_folder(family=family)
    run = record(run_config(tmp_path, "ray_grpo", model=folder, run={"train_iters": 3}, **sizes))
    assert all(1 <= run.metrics[i]["rollout/logprob_error"] + 1e-6 < 1.001 for i in (1, 2, 3))
    assert run.metrics[3]["actor/kl_loss"] > 1e-3
    exported, first = (dict(published_tensors(tensors_in(f), family)) for f in (tmp_path / "run/hf", folder))
    assert_identical(exported, {n: torch.from_numpy(w) for n, w in run.steps("actor")[-1]["after"].items()})
    frozen = {name for name in first if torch.equal(first[name], exported[name])}
    assert frozen == {name for name in first if name.endswith("e_score_correction_bias")}
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "hf", output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize(
    ("family", "sizes", "published_name"),
    [
        ("llama", {"tp": 2, "pp": 2}, "model.layers.1.mlp.up_proj.weight"),
        ("qwen2", {"tp": 2}, "model.layers.1.self_attn.k_proj.bias"),
        ("qwen3", {}, "model.layers.1.self_attn.q_norm.weight"),
        pytest.param("mistral", {"tp": 2}, "model.layers.1.self_attn.k_proj.weight", marks=pytest.mark.slow),
        ("gpt_oss", {"dp": 2, "tp": 2, "ep": 2}, "model.layers.1.mlp.experts.down_proj_bias"),
        ("qwen3_moe", {"dp": 2, "tp": 2, "ep": 2, "pp": 2}, "model.layers.1.mlp.experts.3.gate_proj.weight"),
        (
            "deepseek_v3",
            {"tp": 2, "moe_tp_extend_ep": True},
            "model.layers.1.mlp.gate.e_score_correction_bias",
        ),
    ],
)
def test_import_then_export_is_bit_identical(tmp_path, monkeypatch, family, sizes, published_name):
    monkeypatch.setattr("mindspeed_rl_port.weights.stored_form.BUCKET_BYTES", 20_000)
    folder = model_folder(family, tie_word_embeddings=family == "llama")
    target = imported_and_exported(tmp_path, folder, sp=True, **sizes)
    assert published_name in tensors_in(target)
    assert_identical(tensors_in(target), tensors_in(folder))
    index = json.loads((target / "model.safetensors.index.json").read_text())["weight_map"]
    assert index == {name: file.name for file in target.glob("*.safetensors") for name in load_file(file)}
    ids = torch.arange(20)[None]
    assert torch.equal(language_model(target)(ids).logits, language_model(folder)(ids).logits)


@pytest.mark.parametrize("scaled", [False, True])
def test_the_exported_config_also_has_the_older_spellings(tmp_path, scaled):
    rope = YARN if scaled else {"rope_type": "default", "rope_theta": 1000.0}
    folder = model_folder("qwen3_moe", rope_parameters=rope)
    target = imported_and_exported(tmp_path, folder)
    fields = json.loads((target / "config.json").read_text())
    older = fields["rope_theta"], fields["num_experts"], fields.get("rope_scaling", {}).get("factor")
    assert older == (1000, 4, 4 if scaled else None)
    ids = torch.arange(20)[None]
    assert torch.equal(language_model(target)(ids).logits, language_model(folder)(ids).logits)


@pytest.mark.parametrize(("family", "sizes"), [("qwen3_moe", {"tp": 2}), ("deepseek_v3", {"dp": 2, "ep": 2})])
def test_fused_experts_match_transformers(tmp_path, family, sizes):
    language_model(model_folder(family)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors_in(tmp_path)
    assert_matches(tmp_path, updates=1, sp=True, **sizes)


def test_the_multi_token_prediction_layer_is_skipped(tmp_path):
    folder = shutil.copytree(model_folder("deepseek_v3", num_nextn_predict_layers=1), tmp_path / "model")
    save_file(
        tensors_in(folder) | {"model.layers.2.eh_proj.weight": torch.ones(2)}, folder / "model.safetensors"
    )
    source = actor_source(make_config(folder))
    assert "multi-token-prediction layer is skipped" in source.notices[0]
    assert "model.layers.2.eh_proj.weight" not in source.shapes


def test_block_fp8_weights_are_read_as_bf16(tmp_path):
    """Blocks of 8 x 16 divide neither every matrix nor its tensor-parallel shards."""
    folder = shutil.copytree(model_folder("deepseek_v3"), tmp_path / "fp8")
    stored, expected = tensors_in(folder), {}
    for name, weight in list(stored.items()):
        expected[name] = weight.clone()
        if "_proj" in name:
            scales = torch.empty(math.ceil(len(weight) / 8), math.ceil(weight.shape[1] / 16))
            stored[name], stored[f"{name}_scale_inv"] = weight.to(torch.float8_e4m3fn), scales
            for row, column in np.ndindex(*scales.shape):
                block = slice(8 * row, 8 * row + 8), slice(16 * column, 16 * column + 16)
                scales[row, column] = scale = weight[block].abs().max() / 448
                stored[name][block] = (weight[block] / scale).to(torch.float8_e4m3fn)
                expected[name][block] = (stored[name][block].float() * scale).bfloat16()
    save_file(stored, folder / "model.safetensors")
    quantization = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 16]}}
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | quantization)
    )
    assert_identical(tensors_in(imported_and_exported(tmp_path, folder, tp=2, sp=True)), expected)


def plain_balance_loss(router_logits, top_k):
    """Fedus et al., 2022, equation 4, with the load shared among a token's experts."""
    probabilities = router_logits.softmax(-1)
    experts = probabilities.shape[1]
    load = probabilities.topk(top_k).indices.flatten().bincount(minlength=experts) / (
        top_k * len(probabilities)
    )
    return experts * (load * probabilities.mean(0)).sum()


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"seq_aux": True, "cp": 2},
        {"seq_aux": True, "dp": 2, "micro_batch_size": 1},
        {"seq_aux": True, "micro_batch_size": 1},
        {"micro_batch_size": 1},
        {"tp": 2, "sp": True, "cp": 3, "rl": {"use_remove_padding": False}},
        {"pp": 2, "num_layers_per_virtual_pipeline_stage": 1},  # adds a filler micro-batch
        {
            "cp": 2,
            "ep": 2,
            "recompute_granularity": "full",
            "recompute_method": "block",
            "recompute_num_layers": 3,
        },
    ],
    ids=[
        "plain",
        "per-sequence",
        "per-sequence-dp2",
        "per-sequence-split",
        "split",
        "padded",
        "filler",
        "recomputed",
    ],
)
def test_the_balance_loss_covers_real_tokens_only(sizes):
    folder, samples = model_folder("qwen3_moe", num_hidden_layers=4), ragged_batch([(2, [2, 4])], VOCAB)
    if "pp" in sizes:  # two samples would be spread over both micro-batches
        samples = samples[1:]
    config = make_config(folder, moe_aux_loss_coeff=0.1, sampling={"temperature": 1.0}, **sizes)
    assert any("moe_aux_loss_coeff=0.1 makes the result depend on the layout" in n for n in notices(config))
    with running_actor(config) as actor:
        actor.backward(weighted(samples, token_level=True), sft_loss)
        ours = actor.group.call_all("gradients", "actor")[0]

    model, logits = language_model(folder), {}
    for layer in model.model.layers:  # a sample's last token is a label only, so the engine never routes it
        layer.mlp.register_forward_pre_hook(
            lambda mlp, inputs: logits.setdefault(mlp, []).append(inputs[0][0, :-1] @ mlp.gate.weight.T)
        )
    loss = -torch.cat(
        [distribution(model, s.prompt.tolist(), s.response.tolist())[0] for s in samples]
    ).mean()
    for sequences in logits.values():
        pools = sequences if sizes.keys() & {"seq_aux", "micro_batch_size"} else [torch.cat(sequences)]
        loss += 0.1 * sum(len(pool) * plain_balance_loss(pool, 2) for pool in pools) / sum(map(len, pools))
    loss.backward()
    plain = {name: weight.grad for name, weight in model.named_parameters() if ".experts." not in name}
    assert "model.layers.3.mlp.gate.weight" in plain
    assert max(gradient_errors(ours, plain).values()) < 1e-4


def test_a_model_block_alone_trains_samples_and_exports(tmp_path):
    save_tiny_tokenizer(tmp_path / "tokenizer")
    block = {
        "model": "qwen3_30b_a3b",
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "kv_channels": 8,
        "ffn_hidden_size": 16,
        "num_experts": 4,
        "moe_router_topk": 2,
        "moe_ffn_hidden_size": 8,
        "padded_vocab_size": 100,
        "init_method_std": 0.2,
    }
    settings = block | {"train_iters": 2}
    run = record(run_config(tmp_path, "ray_grpo", model=tmp_path / "tokenizer", run=settings, tp=2, sp=True))
    assert run.metrics[2]["rollout/logprob_error"] < 1.001
    assert run.metrics[2]["actor/grad_norm"] > 0
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "hf", output_loading_info=True)
    assert not any(report.values())
    assert (type(model).__name__, model.config.hidden_size) == ("Qwen3MoeForCausalLM", 32)


class OnMeta:
    def __init__(self, rank, world_size, init_method):
        patch_for_cpu()
        dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
        sizes = parallel_sizes(config_from_dict({}).actor, 1)
        parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
        torch.cuda.current_device = lambda: torch.device("meta")

    def count(self, role, architecture):
        with torch.device("meta"):
            (model,) = build_chunks(role, architecture, value_head=False, fused=FusedKernels())
        return sum(weight.numel() for weight in model.parameters())

    def close(self):
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "name",
    [
        "qwen25_7b",
        "qwen25_32b",
        "qwen3_8b",
        "qwen3_32b",
        "qwen3_30b_a3b",
        "qwen3_235b_a22b",
        "qwen35_9b",
        pytest.param("qwen35_35b_a3b", marks=pytest.mark.slow),
        "deepseekv3_671b",
        "gpt_oss_20b",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("glm45_air", "glm47_flash", "kimi_k2_1t")),
    ],
)
def test_a_published_shape_has_transformers_parameter_count(name):
    role = config_from_dict({"actor_config": {"model": name}}).actor
    architecture = read_architecture(hf_config_from_block(role), name)
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(architecture).num_parameters()
    with ForkedCluster() as cluster:
        assert cluster.start(OnMeta, 1).call_all("count", role, architecture) == [expected]
