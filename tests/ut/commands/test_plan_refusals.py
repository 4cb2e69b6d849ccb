"""`msrl plan` refuses the models that training would."""

import json

import pytest

from mindspeed_rl_port.commands.main import main

QWEN = {
    "model_type": "qwen2",
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}


def plan(folder, preset, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return main(["plan", "--config-name", preset, f"megatron_training.load={folder}"])


@pytest.mark.parametrize("preset", ["grpo_smollm2_135m_cpu", "grpo_qwen25_7b_A3"])  # the second has a block
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "'gemma2' is not supported"),
        ({"model_type": "gpt2", "hidden_size": None}, "'gpt2' is not supported"),
        ({"use_sliding_window": True, "sliding_window": 0}, "sliding_window=0"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
    ],
)
def test_an_unsupported_model_is_refused(tmp_path, capsys, preset, change, named):
    assert plan(tmp_path, preset, QWEN | change) == 2
    output = capsys.readouterr()
    assert named in output.err and "fits" not in output.out


def test_the_block_must_be_that_of_the_model_on_disk(tmp_path, capsys):
    assert plan(tmp_path, "grpo_qwen25_7b_A3", QWEN) == 0
    assert plan(tmp_path, "grpo_qwen25_7b_A3", QWEN | {"num_hidden_layers": 80}) == 2
    assert "num_layers=28 in the config" in capsys.readouterr().err
