"""Each sampler's routes, against the experts that transformers chooses for the same tokens."""

import pytest

from tests.support.routes import WITH_EXPERTS, assert_routes_outlast_stops_and_updates
from tests.support.sampling import STAND_INS, assert_episodes_are_exact
from tests.support.tiny import make_config, model_folder, running_actor
from tests.support.vllm_runs import opened, vllm_config

slow = pytest.mark.slow
TP, EP = "infer_tensor_parallel_size", "infer_expert_parallel_size"


@pytest.mark.parametrize(
    "family", [f if f == "glm4_moe" else pytest.param(f, marks=slow) for f in WITH_EXPERTS]
)
def test_turns_that_continue_and_fork_have_the_routes_of_their_whole_context(family):
    """The built-in sampler reads most of a later turn's from its cache."""
    generate = {
        "max_num_seqs": 4,
        "max_num_batched_tokens": 64,
        "sampling_config": {"max_tokens": 40, "temperature": 0.7},
    }
    rl = {"routing_replay": True, "max_prompt_length": 201}
    config = make_config(model_folder(family), rl=rl, sections={"generate_config": generate})
    with running_actor(config) as actor:
        assert_episodes_are_exact(actor, with_routes=True)


@pytest.mark.parametrize(
    ("kind", "separate", "generate", "ranks"),
    [
        ("cuda", 0, {}, 1),
        pytest.param("npu", 0, {EP: 2}, 2, marks=slow),
        pytest.param("cuda", 2, {TP: 2}, 1, marks=slow),
        pytest.param("cpu", 1, {"backend": "builtin"}, 1, marks=slow),
    ],
    ids=["vllm", "vllm-ep2", "vllm-separate-tp2", "builtin-separate"],
)
def test_routes_outlast_a_stop_string_and_an_update(monkeypatch, kind, separate, generate, ranks):
    monkeypatch.syspath_prepend(STAND_INS)
    config = vllm_config(model_folder("glm4_moe", num_hidden_layers=3), kind, separate, generate, dp=ranks)
    with opened(config.replace(rl={"routing_replay": True})) as (actor, rollout):
        assert_routes_outlast_stops_and_updates(actor, rollout)
