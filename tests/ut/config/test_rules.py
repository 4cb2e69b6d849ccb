import re
from inspect import isgeneratorfunction

import pytest

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.rules import algorithm as algorithm_rules
from mindspeed_rl_port.config.rules import data as data_rules
from mindspeed_rl_port.config.rules import engine as engine_rules
from mindspeed_rl_port.config.rules import layout as layout_rules
from mindspeed_rl_port.config.rules import rollout as rollout_rules
from mindspeed_rl_port.config.rules.layout import CHUNK, CP, EP, PP, TP
from mindspeed_rl_port.config.rules.validate import notices, validate
from mindspeed_rl_port.errors import UserError
from tests.support.paths import FIXTURES

DENSE = {"model": "qwen25_7b"}  # 28 layers, 28 heads, 4 KV heads
MOE = {"model": "qwen3_30b_a3b", "sequence_parallel": True}  # 128 experts
FULL = {"recompute_granularity": "full"}
HYBRID = {"context_parallel_algo": "hybrid_cp_algo"}
SMALL_MAP = str(FIXTURES / "expert_map.json")  # 2 layers of 4 experts
ON_H100 = {"megatron_training": {"hardware": "H100"}}
INFER_TP, INFER_EP = "infer_tensor_parallel_size", "infer_expert_parallel_size"


def vllm(model, ranks, **keys):
    return {"actor": model, "ranks": ranks, "generate_config": {"backend": "vllm", **keys}}


def pool(devices):
    return {"rl": {"rollout_resource": {"num_npus": devices}}}


def profiled(**keys):
    return {"profiler_config": {"integrated": {"profile": True, **keys}}}


def build(actor=(), rl=(), algorithm="grpo", ranks=None, **sections):
    rl = {"n_samples_per_prompt": 4, "actor_resource": {"num_npus": ranks}, **dict(rl)}
    return config_from_dict({"actor_config": dict(actor), "rl_config": rl, **sections}, algorithm)


def broken(config, architectures=None, **options):
    try:
        validate(config, architectures, **options)
    except UserError as error:
        return re.findall(r"^\[([a-z-]+)\]", str(error), re.MULTILINE)
    return []


REFUSED = [
    ("ranks-fit-layout", {"actor": {CP: 3}, "ranks": 4}),
    ("ranks-fit-layout", {"algorithm": "ppo", "ranks": 3, "critic_config": {TP: 2}}),
    ("ranks-fit-experts", {"actor": MOE | {TP: 2, EP: 4}, "ranks": 4}),
    ("hybrid-cp-degree", {"actor": HYBRID | {CP: 4}}),
    ("hybrid-cp-degree", {"actor": HYBRID | {CP: 4, "ulysses_degree_in_cp": 3}}),
    ("virtual-pipeline", {"actor": {CHUNK: 2}}),
    ("virtual-pipeline", {"actor": {CHUNK: 2, PP: 2, "num_layer_list": "2,2"}}),
    ("layer-list-length", {"actor": {"num_layer_list": "2,2"}}),
    ("noop-layers-distinct", {"actor": {"noop_layers": "1,1"}}),
    ("sizes-divide-by-tp", {"actor": DENSE | {TP: 7}}),
    ("sizes-divide-by-tp", {"actor": MOE | {TP: 2, "moe_ffn_hidden_size": 7}}),
    ("sequence-parallel-required", {"actor": {"model": "deepseekv3_671b", TP: 2}}),
    ("experts-divide-by-ep", {"actor": DENSE | {EP: 2}, "ranks": 2}),
    ("experts-divide-by-ep", {"actor": MOE | {EP: 3}, "ranks": 3}),
    ("experts-divide-by-ep", {"actor": MOE | {EP: 64, TP: 4, "moe_tp_extend_ep": True}, "ranks": 256}),
    ("layers-fill-pipeline", {"actor": DENSE | {PP: 2, "num_layer_list": "14,13"}}),
    ("layers-fill-pipeline", {"actor": DENSE | {PP: 2, CHUNK: 4}}),
    ("layers-fill-pipeline", {"actor": DENSE | {"noop_layers": 28}}),
    ("attention-heads", {"actor": DENSE | {"num_query_groups": 3}}),
    ("router-groups", {"actor": MOE | {"moe_router_topk": 129}}),
    ("router-groups", {"actor": {"model": "deepseekv3_671b", "moe_router_num_groups": 7}}),
    ("model-block", {"actor": DENSE | {"swiglu": False}}),
    ("recompute-settings", {"actor": FULL}),
    ("recompute-settings", {"actor": {"recompute_granularity": "selective", "recompute_num_layers": 1}}),
    ("overlapped-gather", {"actor": {"overlap_param_gather": True, "overlap_grad_reduce": True}}),
    ("learning-rate-range", {"actor": {"min_lr": 1}}),
    ("balance-loss-kind", {"actor": {"moe_aux_loss_coeff": 0.1, "moe_router_load_balancing_type": "none"}}),
    ("packing-flags", {"actor": {"reset_attention_mask": False}}),
    ("packing-flags", {"actor": {"variable_seq_lengths": False}}),
    ("shared-prompt-is-exact", {"actor": {"hidden_dropout": 0.1}, "rl": {"share_prompt": True}}),
    ("budget-holds-longest-sample", {"rl": {"max_packing_token_size": 511 + 128 - 1}}),
    ("budget-holds-longest-sample", {"algorithm": "dpo", "rl": {"ref_max_packing_token_size": 4095}}),
    ("colocated-ranks", {"rl": {"reference_resource": {"num_npus": 2}}}),
    ("function-names", {"rl": {"verifier_function": ["final_anser"]}}),
    ("function-names", {"rl": {"policy_loss": "grpo"}}),
    ("rows-at-hand", {"actor": {"data_path": "<python>:rows"}}),
    ("rows-at-hand", {"algorithm": "sft", "actor": {"valid_data_path": "<python>:rows"}}),
    ("rows-at-hand", {"actor": {"data_path": ["a.jsonl", "<python>:rows", "<python>:rows"]}}),
    ("data-sets-differ", {"actor": {"data_path": ["a.jsonl", "a.jsonl"]}}),
    ("data-weights", {"actor": {"data_path": "a.jsonl", "data_weights": [1, 2]}}),
    ("data-weights", {"algorithm": "dpo", "actor": {"data_path": ["a", "b"], "data_weights": [0, 0]}}),
    ("gae-goes-with-ppo", {"rl": {"adv_estimator": "gae"}}),
    ("gae-goes-with-ppo", {"algorithm": "ppo", "rl": {"adv_estimator": "rloo"}}),
    ("group-size", {"rl": {"n_samples_per_prompt": 1}}),
    ("dr-grpo-denominator", {"rl": {"adv_estimator": "dr_grpo", "policy_loss": "gspo"}}),
    ("clip-higher-order", {"rl": {"clip_higher_enable": True, "clip_ratio_low": 0.2}}),
    ("enough-groups-in-flight", {"rl": {"max_staleness": 1, "groups_in_flight": 10_000}}),
    ("dual-clip-loss", {"rl": {"clip_ratio_dual": 3, "policy_loss": "cispo"}}),
    ("importance-range", {"rl": {"importance_sampling_range": [5]}}),
    ("importance-range", {"rl": {"importance_sampling_range": [5, 0.5]}}),
    ("importance-range", {"rl": {"importance_sampling_range": [1, 5]}}),
    ("importance-range", {"rl": {"importance_sampling_range": [-1, 5]}}),
    ("importance-cap", {"rl": {"importance_sampling_cap": 0.5, "max_staleness": 1}}),
    ("importance-cap", {"rl": {"importance_sampling_cap": 5, "importance_sampling_range": [0.5, 5]}}),
    ("training-temperature", {"generate_config": {"sampling_config": {"temperature": 0}}}),
    ("room-for-a-response", {"generate_config": {"max_model_len": 511}}),
    ("reward-source", {"rl": {"rule_reward": False}}),
    ("reward-source", {"actor": {"load": "policy"}, "reward_config": {"micro_batch_size": 2}}),
    ("verifier-weights", {"rl": {"verifier_weight": [1, 2]}}),
    ("filter-metric", {"rl": {"filter_groups_enable": True, "filter_groups_metric": "acc"}}),
    ("overlong-buffer", {"rl": {"overlong_buffer_enable": True}}),
    (
        "overlong-buffer",
        {"rl": {"overlong_buffer_enable": True, "overlong_buffer": 8, "rollout_max_tokens": 64}},
    ),
    ("label-smoothing", {"algorithm": "dpo", "actor": {"dpo_loss_type": "ipo", "dpo_label_smoothing": 0.1}}),
    ("ranks-fit-rollout", vllm(MOE, 4, **{INFER_TP: 2, INFER_EP: 4})),
    ("ranks-fit-rollout", {"actor": {"device": "npu"}, "generate_config": {INFER_TP: 2}}),
    ("ranks-fit-rollout", vllm(DENSE, 4, **{INFER_TP: 2}) | pool(3)),
    ("separate-engine-fits-a-node", vllm(MOE, 1, **{INFER_TP: 4, INFER_EP: 4}) | pool(16) | ON_H100),
    ("profile-is-not-empty", profiled(stage="actor_generate") | pool(1)),
    ("rollout-pipeline", vllm(DENSE, 2, infer_pipeline_parallel_size=2)),
    ("expert-balancing", vllm(MOE, 2, expert_map_path="map.json")),
    ("expert-balancing", vllm(MOE, 2, expert_map_path="map.json", expert_counts_path="c", **{INFER_EP: 2})),
    ("expert-balancing", vllm(MOE, 2, expert_counts_path="counts", enforce_eager=False, **{INFER_EP: 2})),
    ("experts-stay-in-place", vllm(MOE, 2, eplb_token_collects=True, **{INFER_EP: 2})),
    ("expert-map-fits", vllm(MOE, 2, expert_map_path=SMALL_MAP, **{INFER_EP: 2})),
    ("sizes-divide-by-rollout-tp", vllm(DENSE, 8, **{INFER_TP: 8})),
    ("sizes-divide-by-rollout-tp", vllm(DENSE, 14, **{INFER_TP: 14})),
    ("delta-heads", {"actor": {"model": "qwen35_9b", "linear_num_value_heads": 24}}),
    ("vllm-runs-the-model", vllm({"model": "gpt_oss_20b"}, 14, **{INFER_TP: 2})),
    ("vllm-on-a-cpu", vllm({"model": "glm47_flash", "device": "cpu"}, 1)),
    ("experts-fill-rollout", vllm(DENSE, 2, **{INFER_EP: 2})),
    ("experts-fill-rollout", vllm(MOE, 3, **{INFER_EP: 3})),
    ("profile-is-not-empty", profiled(profile_step_start=2)),
    ("profile-is-not-empty", profiled(profile_ranks=[0, 1])),
]

ACCEPTED = [
    vllm(DENSE, 3, **{INFER_TP: 2}) | pool(4),
    {"algorithm": "ppo", "critic_config": {"finetune": False, "save_interval": 7}},
    vllm(MOE | {TP: 2, EP: 2}, 32, **{INFER_TP: 8, INFER_EP: 2}),  # more ranks than KV heads
    {"actor": {"device": "cpu"}, "generate_config": {INFER_TP: 8}},
    profiled(profile_step_start=5, profile_step_end=-1, profile_ranks=0),
    profiled(profile=False, stage="anything"),
    {"actor": DENSE | {CP: 8, TP: 4, PP: 3, "micro_batch_size": 7, "global_batch_size": 5}, "ranks": 288},
    {"actor": DENSE | HYBRID | {CP: 6, "ulysses_degree_in_cp": 3, "attention_mask_type": "general"}},
    {"actor": DENSE | {PP: 4, CHUNK: 2, "num_layers": 32, "noop_layers": "0,1,30,31"}},
    {"actor": MOE | {TP: 2, EP: 4, "moe_tp_extend_ep": True, "moe_ffn_hidden_size": 7}, "ranks": 8},
    {"actor": MOE | {CP: 2, EP: 2, "ffn_hidden_size": 7, TP: 2}},
    {"actor": {TP: 7}},  # no model block, so nothing is known to clash
    {"actor": {"reset_attention_mask": False, "reset_position_ids": True}},
    {"actor": {"reset_attention_mask": False}, "rl": {"use_remove_padding": False}},
    {"rl": {"max_packing_token_size": 511 + 128}},
    {"actor": {"micro_batch_size": 2}, "rl": {"max_packing_token_size": 1}},
    {"rl": {"use_integrated_worker": False, "reference_resource": {"num_npus": 2}}},
    {"rl": {"verifier_function": ["my.py:score", "acc"], "adv_estimator": "pkg.mod:advantage"}},
    {"algorithm": "ppo", "rl": {"n_samples_per_prompt": 1}},
    {"algorithm": "dapo", "ref_config": {TP: 3}, "critic_config": {TP: 3, "swap_optimizer": True}},
    {"algorithm": "sft", "rl": {"n_samples_per_prompt": 1, "adv_estimator": "gae"}},
]


@pytest.mark.parametrize(("rule", "settings"), REFUSED)
def test_refused_once_by_its_rule(rule, settings):
    assert broken(build(**settings)) == [rule]


@pytest.mark.parametrize("settings", ACCEPTED)
def test_accepted(settings):
    assert broken(build(**settings)) == []


def test_every_rule_has_a_case():
    modules = (algorithm_rules, data_rules, engine_rules, layout_rules, rollout_rules)
    tables = [table for module in modules for name, table in vars(module).items() if name.endswith("_RULES")]
    names = {rule.__name__.replace("_", "-") for table in tables for rule in table}
    functions = [item for module in modules for item in vars(module).values() if isgeneratorfunction(item)]
    assert set(functions) == {rule for table in tables for rule in table}  # none is missed by its annotations
    assert names - {rule for rule, _ in REFUSED} == {"torchrun-launch"}


def test_all_violations_come_at_once_with_keys_values_and_fixes():
    with pytest.raises(UserError) as error:
        validate(build(DENSE | {TP: 3}, {"n_samples_per_prompt": 1}, ranks=4), require_inputs=True)
    message = str(error.value)
    assert "5 problems" in message
    assert message.count("Fix: ") == 5
    assert f"actor_config.{TP} = 3" in message
    assert f"set actor_config.{TP} to 1, 2 or 4" in message
    assert "set rl_config.actor_resource.num_npus to 3 or 6" in message


def test_config_json_is_checked_for_each_role():
    nine_heads = {"num_hidden_layers": 2, "hidden_size": 72, "num_attention_heads": 9, "intermediate_size": 6}
    nine_heads["model_type"] = "llama"
    config = build(DENSE, ranks=2, ref_config={TP: 2})
    assert broken(config, {"actor": nine_heads}) == []
    with pytest.raises(UserError, match=f"set ref_config.{TP} to 1 or 3"):
        validate(config, {"ref": nine_heads})


@pytest.mark.parametrize(
    ("settings", "rules"),
    [
        ({"algorithm": "dpo", "actor": {TP: 2}}, []),
        ({"algorithm": "grpo"}, ["torchrun-launch"]),
        ({"algorithm": "sft", "ranks": 2}, ["torchrun-launch"]),
        ({"algorithm": "dpo", "ref_config": {TP: 2}}, ["torchrun-launch"]),
    ],
)
def test_under_torchrun(monkeypatch, settings, rules):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "x")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert broken(build(**settings)) == rules


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"actor": {"moe_aux_loss_coeff": 0.01}}, "depend on the layout"),
        ({"generate_config": {"max_model_len": 600}}, "at 89 tokens"),
        ({"algorithm": "ppo", "rl": {"init_kl_coef": 0.1}}, "use_kl_in_reward"),
        ({"algorithm": "ppo", "rl": {"critic_warmup": 100}}, "the actor is not trained"),
        ({"rl": {"clip_ratio_high": 0.28}}, "No effect in this run: clip_ratio_high."),
        ({"actor": {"micro_batch_size": 1}, "rl": {"use_dynamic_bsz": True}}, "run: micro_batch_size."),
        ({"actor": {"device": "cpu"}, "generate_config": {INFER_TP: 8}}, f"run: {INFER_TP}."),
        ({"algorithm": "sft"}, "No effect in this run: n_samples_per_prompt."),
    ],
)
def test_notices(settings, text):
    (notice,) = notices(build(**settings))
    assert text in notice


def test_a_plain_config_has_no_notice():
    assert notices(build(DENSE)) == []


@pytest.mark.parametrize(("device", "idle"), [("npu", ""), ("cuda", ", hccl_buffersize")])
def test_ascends_keys_are_named_where_they_do_nothing(device, idle):
    config = build({"device": device}, {"hccl_buffersize": 64}, generate_config={"eplb_token_save_path": "x"})
    assert notices(config) == [f"No effect in this run: eplb_token_save_path{idle}."]
