"""Uses a family that the package does not ship. Run it beside a copy of the package that has its file."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.models.architecture import read_architecture
from tests.support.recorded_run import policy_folder, record, run_config
from tests.support.tiny import FAMILIES, assert_matches, model_folder

BLOCK = {
    "spec": "ministral",
    "num_layers": 32,
    "hidden_size": 4096,
    "ffn_hidden_size": 14336,
    "num_attention_heads": 32,
    "num_query_groups": 8,
    "padded_vocab_size": 32768,
    "untie_embeddings_and_output_weights": True,
}


def msrl(command, *arguments, **keys):
    Path("own.yaml").write_text(
        yaml.safe_dump({"megatron_training": {"stage": "sft", "device": "cpu", **keys}})
    )
    return main([command, "--config-dir", ".", "--config-name", "own", *arguments])


def use_it():
    FAMILIES["ministral"] = {"sliding_window": 3, "head_dim": 8}  # the test's list
    inputs = {"load": "model", "data_path": "rows.jsonl"}
    assert msrl("check", **BLOCK, **inputs) == 0
    assert msrl("check", **BLOCK, **inputs, num_experts=8) == 2
    assert msrl("plan", **BLOCK) == 0
    assert msrl("plan", load=str(model_folder("ministral"))) == 0
    assert msrl("verify", "--tiny", **BLOCK, bf16=False) == 0
    with pytest.raises(UserError, match="hidden_act="):
        read_architecture({"model_type": "ministral", "hidden_act": "gelu"}, "config.json")

    assert_matches(model_folder("ministral"), updates=1, tp=2, sp=True)
    run = record(run_config(Path("grpo").absolute(), "ray_grpo", model=policy_folder(family="ministral")))
    assert run.metrics[1]["rollout/logprob_error"] < 1.001 and run.metrics[1]["actor/grad_norm"] > 0
    exported, trained = load_file("grpo/run/hf/model.safetensors"), run.steps("actor")[-1]["after"]
    assert all(torch.equal(exported[name], torch.from_numpy(weight)) for name, weight in trained.items())
    assert json.loads(Path("grpo/run/hf/config.json").read_text())["architectures"] == [
        "MinistralForCausalLM"
    ]
    assert not any(AutoModelForCausalLM.from_pretrained("grpo/run/hf", output_loading_info=True)[1].values())

    from tests.soak.random_layouts import draw
    from tests.support.layout_cases import CASES, pairs, possible_pairs  # made from the list, on import

    assert "ministral" in {case["family"] for case in CASES} & {draw(seed)[0] for seed in range(150)}
    assert set().union(*map(pairs, CASES)) == possible_pairs()


if __name__ == "__main__":
    use_it()
