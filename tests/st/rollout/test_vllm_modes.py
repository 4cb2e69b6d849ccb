"""Stale samples, separate samplers and LoRA on the stand-in for vLLM, on both simulated accelerators."""

import pytest

from mindspeed_rl_port.errors import UserError
from tests.support.recorded_run import run_config
from tests.support.resumable import run
from tests.support.sampling import STAND_INS, OnStandIn
from tests.support.simulated import KINDS
from tests.support.tiny import model_folder
from tests.support.vllm_runs import (
    assert_a_stale_run_replays,
    assert_a_stop_string_ends_it_early,
    assert_going_on_draws_new_numbers,
    assert_responses_go_on_exactly,
    opened,
    vllm_config,
)

slow = pytest.mark.slow
TP, EP = "infer_tensor_parallel_size", "infer_expert_parallel_size"


@pytest.mark.parametrize(
    ("kind", "family", "devices", "generate", "ranks"),
    [
        ("npu", "qwen3_moe", 4, {TP: 2, EP: 2, "enforce_eager": False}, 1),
        pytest.param("cuda", "llama", 4, {TP: 2}, 2, marks=slow),
    ],
)
def test_a_separate_engine_gives_each_token_its_own_version(kind, family, devices, generate, ranks):
    folder = model_folder(family, tie_word_embeddings=family == "llama")
    config = vllm_config(folder, kind, devices, generate, pp=ranks)
    with opened(config) as (actor, rollout):
        last = assert_responses_go_on_exactly(actor, rollout, config)
        assert_a_stop_string_ends_it_early(actor, rollout, *last)
        assert_going_on_draws_new_numbers(rollout, *last)


@slow
@pytest.mark.parametrize("separate", [0, 2], ids=["shared", "separate"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_with_stale_samples_replays(tmp_path, monkeypatch, kind, separate):
    monkeypatch.syspath_prepend(STAND_INS)
    assert_a_stale_run_replays(tmp_path, device=kind, separate=separate)


@pytest.mark.parametrize(
    ("kind", "family", "targets", "ranks"),
    [
        ("cuda", "deepseek_v3", "q_a_proj,q_b_proj,kv_a_proj_with_mqa,o_proj,gate_proj,up_proj,down_proj", 1),
        pytest.param("cuda", "gpt_oss", "v_proj", 2, marks=slow),
        pytest.param("npu", "qwen3_moe", "linear_qkv,linear_fc1,linear_fc2", 2, marks=slow),
    ],
)
def test_adapters_are_applied_beside_a_base_that_is_loaded_once(kind, family, targets, ranks):
    lora = {"lora_target_modules": targets.split(","), "lora_r": 3, "lora_alpha": 6}
    folder = model_folder(family, **{"swiglu_limit": 7.0} if family == "gpt_oss" else {})
    config = vllm_config(
        folder, kind, 0, {"dtype": "bfloat16", TP: ranks, "enforce_eager": False}, dp=ranks, **lora
    )
    with opened(config, OnStandIn) as (actor, rollout):
        assert_responses_go_on_exactly(actor, rollout, config)
        assert set(actor.group.call_all("engine_field", "reloads")) == {1}
        assert {options["max_lora_rank"] for options in actor.group.call_all("engine_field", "options")} == {
            8
        }


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_separate_engine_takes_adapters(kind):
    lora = {"lora_target_modules": ["all-linear"], "lora_r": 3, "lora_alpha": 6}
    config = vllm_config(model_folder("qwen3_moe"), kind, 2, {"dtype": "bfloat16", EP: 2}, **lora)
    with opened(config) as (actor, rollout):
        assert_responses_go_on_exactly(actor, rollout, config)


@pytest.mark.parametrize(
    ("family", "actor", "rule"),
    [
        ("glm4_moe_lite", {}, "vllm-on-a-cpu"),
        ("qwen3_moe", {"lora_target_modules": ["q_proj"]}, "vllm-lora-beside-cpu-experts"),
    ],
)
def test_what_a_cpu_gets_wrong_is_refused_when_auto_finds_one(tmp_path, monkeypatch, family, actor, rule):
    monkeypatch.syspath_prepend(STAND_INS)
    config = run_config(tmp_path, "ray_grpo", model=model_folder(family), run={"device": "auto"}, **actor)
    with pytest.raises(UserError, match=rule):
        run(config.replace(generate={"backend": "vllm"}))
