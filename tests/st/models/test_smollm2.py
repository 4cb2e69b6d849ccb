"""A real model from the hub: HuggingFaceTB/SmolLM2-135M-Instruct."""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.verify.reference import Reference
from tests.oracles.plain_algorithms import distribution, language_model
from tests.support.tiny import actor_source, make_config, running_actor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {
    "A shelf holds 12 books and a box holds 30. How many are there together?": ["42.", "12 + 30 = 42 books."],
    "Name a river.": ["The Nile runs north through eleven countries before it reaches the sea.", "Rhine"],
}


def test_fp32_log_probs_are_transformers():
    tokenizer, samples = AutoTokenizer.from_pretrained(MODEL), []
    for group, (question, answers) in enumerate(ANSWERS.items()):
        chat = [{"role": "user", "content": question}]
        prompt = np.array(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        samples += [Sample(group, prompt, np.array(tokenizer.encode(answer))) for answer in answers]
    with running_actor(make_config(MODEL, "sft")) as actor:
        ours = np.concatenate(actor.infer(samples))
    model = language_model(MODEL).requires_grad_(False)
    plain = np.concatenate([distribution(model, s.prompt.tolist(), s.response.tolist())[0] for s in samples])
    print(f"worst error {np.abs(ours - plain).max():.1e}")
    assert np.abs(ours - plain).max() < 1e-4


def test_import_then_export_is_bit_identical(tmp_path):
    overrides = [f"save={tmp_path}", "train_iters=0", "bf16=true", "valid_data_path=null"]
    assert (
        main(
            ["train", "--config-name", "sft_smollm2_135m_cpu", *(f"megatron_training.{o}" for o in overrides)]
        )
        == 0
    )
    published = load_file(
        Path(snapshot_download(MODEL, allow_patterns="model.safetensors")) / "model.safetensors"
    )
    exported = load_file(tmp_path / "hf" / "model.safetensors")
    assert exported.keys() == published.keys()
    assert all(
        exported[name].dtype == t.dtype and torch.equal(exported[name], t) for name, t in published.items()
    )
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values())
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template


@pytest.mark.slow
def test_verify_passes_on_the_real_weights(capsys):
    assert main(["verify", "--config-name", "grpo_smollm2_135m_cpu", "megatron_training.bf16=true"]) == 0
    printed = capsys.readouterr().out
    assert "fp32: tolerance 0.0001\n" in printed and "30 of 30 layers" in printed
    assert "bf16: on the real weights and the first rows of builtin:larger_number:train." in printed
    assert printed.count("matches transformers") == 2


def test_the_references_probabilities_sum_to_one():
    """In fp32 they do not, and that alone puts its gradients off by 3e-4."""
    config = make_config(MODEL, "sft")
    reference = Reference(actor_source(config), config.actor, temperature=1.0)
    with torch.no_grad():
        totals = reference.distributions(*ragged_batch([(4, [8])], 49152)).double().exp().sum(1)
    assert (totals - 1).abs().max() < 1e-9
