"""Adapters that PEFT writes and opens, and the log-probs by which they are compared."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.verify.compare import ragged_batch
from tests.support.tiny import VOCAB, Probe

SAMPLES = ragged_batch(((7, (5, 9)), (3, (11,))), VOCAB)


def save_with_peft(
    base, folder, kind=AutoModelForCausalLM, safetensors=True, size=0.1, loading=None, **fields
):
    """Returns the model, all of whose trained tensors have moved by about `size`."""
    torch.manual_seed(0)
    settings = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **fields})
    with warnings.catch_warnings(action="ignore"):  # PEFT explains each unusual field
        model = peft.get_peft_model(kind.from_pretrained(base, **loading or {}), settings).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += size * torch.randn_like(weight)
        model.save_pretrained(folder, safe_serialization=safetensors)
    return model


def open_with_peft(adapter):
    """From the adapter's folder alone. PEFT warns of tensors that it does not find."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|Unexpected)")
        return peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).eval()


def edit_config(adapter, **fields):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@torch.no_grad()
def log_probs(model, temperature=1.0):
    found = []
    for sample in SAMPLES:
        tokens = torch.tensor([*sample.prompt, *sample.response])
        logits = model(input_ids=tokens[None]).logits[0, len(sample.prompt) - 1 : -1] / temperature
        found.append(logits.log_softmax(1).gather(1, tokens[len(sample.prompt) :, None])[:, 0])
    return torch.cat(found).numpy()


def plain_log_probs(folder):
    return log_probs(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def assert_same_change(found, expected, base):
    """To 1e-4 of what the adapter does, which must be far more than rounding."""
    assert (change := np.linalg.norm(expected - base)) > 0.1
    assert np.linalg.norm(found - expected) <= 1e-4 * change


class ScoringWorker(Probe):
    """Keeps the live actor's log-probs of SAMPLES after each step, beside the run folder."""

    def __init__(self, config, *others, **named):
        super().__init__(config, *others, **named)
        self._scores = Path(config.run.save).with_name("scores.pickle")

    def step(self, role, lr):
        norm = super().step(role, lr)
        if scores := self.infer("actor", [SAMPLES]):
            self._scores.write_bytes(pickle.dumps(np.concatenate(scores)))
        return norm


def trainers_log_probs(folder):
    return pickle.loads((folder / "scores.pickle").read_bytes())
