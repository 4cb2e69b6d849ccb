"""Samples that are longer than the model's positions get a warning."""

import json

import pytest

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data import hub
from mindspeed_rl_port.run.positions import architectures_at_hand, beyond_positions
from tests.support.mock_hub import mock_hub

SHORT = {"max_position_embeddings": 64}
RL = {"rl_config": {"max_prompt_length": 41}, "generate_config": {"sampling_config": {"max_tokens": 30}}}


@pytest.mark.parametrize(
    ("algorithm", "longest", "tokens"),
    [
        ("grpo", None, 70),
        ("grpo", 35, 65),
        ("grpo", 34, 0),
        ("sft", None, 2048),
        ("dpo", 65, 65),
        ("sft", 64, 0),
    ],
)
def test_the_longest_sample_counts(algorithm, longest, tokens):
    config = config_from_dict(RL if algorithm == "grpo" else {}, algorithm)
    warnings = beyond_positions(config, {"actor": SHORT, "ref": SHORT}, longest)
    expected = f"{tokens:,} tokens, but the actor's model was made for 64 positions"
    assert [expected in warning for warning in warnings] == [True] * bool(tokens)


@pytest.mark.parametrize(
    ("fields", "is_short"),
    [
        ({}, False),
        (
            SHORT | {"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 64}},
            False,
        ),
        (SHORT | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, False),
        (
            SHORT | {"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": 32}},
            True,
        ),
        (SHORT | {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, True),
    ],
)
def test_each_role_has_its_own_limit_and_scaling_raises_it(fields, is_short):
    warnings = beyond_positions(config_from_dict(RL), {"actor": {}, "reward": fields})
    assert ["the reward's model" in warning for warning in warnings] == [True] * is_short


@pytest.mark.parametrize(("seq_length", "warns"), [(64, False), (65, True)])
@pytest.mark.parametrize(
    "model", ["load: .", "load: no/model, model: qwen25_7b, max_position_embeddings: 64"]
)
def test_check_warns(tmp_path, monkeypatch, capsys, model, seq_length, warns):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(SHORT))
    run = f"stage: sft, data_path: a.jsonl, seq_length: {seq_length}, {model}"
    (tmp_path / "job.yaml").write_text(f"megatron_training: {{{run}}}")
    assert main(["check", "--config-name", "job"]) == 0
    assert ("made for 64 positions" in capsys.readouterr().out) == warns


def test_check_reads_the_text_model_beside_a_vision_tower(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": SHORT}))
    config = config_from_dict({"megatron_training": {"load": str(tmp_path)}}, "sft")
    assert "made for 64 positions" in beyond_positions(config, architectures_at_hand(config))[0]


def test_check_knows_a_hub_model_from_the_cache_and_asks_nothing(tmp_path, monkeypatch):
    config = config_from_dict({"megatron_training": {"load": "lab/model"}}, "sft")
    with mock_hub(tmp_path / "cache", monkeypatch) as server:
        server.push("lab/model", {"config.json": json.dumps(SHORT)})
        assert (architectures_at_hand(config), server.requests) == ({"actor": {}}, [])
        hub.download("lab/model", "model", ["config.json"])
        assert architectures_at_hand(config) == {"actor": SHORT}
