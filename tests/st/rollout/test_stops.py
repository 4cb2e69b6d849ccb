"""sampling_config.stop and stop_token_ids, on both back ends and in a run."""

import pytest

from mindspeed_rl_port.commands.main import main
from tests.oracles.plain_algorithms import replay_on_policy
from tests.support.recorded_run import record, run_config
from tests.support.sampling import OnStandIn
from tests.support.stopping import SAMPLING, assert_responses_end_at_their_stops
from tests.support.tiny import Probe, make_config, model_folder, running_actor


@pytest.mark.parametrize(("backend", "ranks"), [("builtin", 1), ("vllm", 2)])
def test_responses_end_at_their_stops(backend, ranks):
    settings = {"backend": backend, "infer_tensor_parallel_size": ranks, "sampling_config": SAMPLING}
    config = make_config(model_folder(), sections={"generate_config": settings}, dp=ranks)
    with running_actor(config, OnStandIn if backend == "vllm" else Probe) as actor:
        assert_responses_end_at_their_stops(actor)


def test_the_stopping_token_is_in_the_text_and_is_trained(tmp_path):
    sampling = {"stop": list("abcdefgh"), "stop_token_ids": 40, "max_tokens": 60}
    config = run_config(tmp_path, "ray_grpo", model=model_folder("qwen3"), sampling=sampling)
    run = record(config)
    replies = [row["response"] for row in run.rollouts(1) if row["response_ids"][-1] != 2]
    stops = set("abcdefghE")  # E is token 40
    assert len(replies) > 6 and all(text[-1] in stops and not stops & set(text[:-1]) for text in replies)
    assert run.metrics[1]["response_length/clip_ratio"] == 0
    replay_on_policy(config, run)


def test_verify_needs_neither_the_tokenizer_nor_the_whole_vocabulary(tmp_path):
    sampling = {"stop": "a", "stop_token_ids": [4999]}
    config = make_config(model_folder(vocab_size=5000), sampling=sampling)
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    assert main(["verify", "--tiny", "--config-name", str(tmp_path / "config.yaml")]) == 0
