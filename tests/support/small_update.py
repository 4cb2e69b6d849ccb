"""A LoRA update so small that merging it into bf16 would change no weight. Every sampler must follow it."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mindspeed_rl_port.algorithms.losses import sft_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.handle import complete
from mindspeed_rl_port.rollout.turns import Request
from tests.support.sampling import loaded
from tests.support.tiny import Probe, make_config, model_folder, running_actor


def without_small_weights(folder):
    """bf16 holds a weight near zero more finely, so in an ordinary model any update moves a few."""
    shutil.copytree(model_folder("llama", hidden_size=512, intermediate_size=512), folder)
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if name.endswith("proj.weight")):
        tensors[name] = (
            (tensors[name].sign() * (0.04 + tensors[name].abs() / 10).clamp(max=0.06)).bfloat16().float()
        )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def assert_the_sampler_follows_a_small_update(folder, worker=Probe, sections=None):
    """Rounding moves a token's gain by about 0.02 nats, so it takes many prompts to compare the means."""
    base = without_small_weights(folder / "model")
    config = make_config(
        folder / "model", run={"bf16": True}, sections=sections, lora_target_modules=["all-linear"]
    )
    # They differ in one token, so each rounds in its own way and one small step raises them all.
    contexts = [np.array([first, *range(3, 15)]) for first in range(15, 79)]
    requests = [Request(context, 0, greedy=True, max_tokens=1) for context in contexts]
    with running_actor(config, worker) as actor:
        before = complete(rollout := loaded(actor), requests)
        samples = [Sample(number, turn.context, turn.ids) for number, turn in enumerate(before)]
        start = np.concatenate(actor.infer(samples))
        actor.update(weighted(samples, True), sft_loss, lr=2e-4)
        trainers_gains = np.concatenate(actor.infer(samples)) - start
        rollout.load(actor.weights(), actor.steps)
        after = complete(rollout, requests)
        adapters = actor.group.call_all("adapters", "actor")[0]
    for name in (name for name in base if name.endswith("proj.weight")):
        a, b = (torch.from_numpy(adapters[name.replace(".weight", f".lora_{f}.weight")]) for f in "AB")
        change = config.actor.lora.scale * b @ a
        assert change.any() and torch.equal((base[name] + change).bfloat16().float(), base[name])
    kept = [n for n, turn in enumerate(after) if turn.ids[0] == before[n].ids[0]]  # a near tie may turn
    assert len(kept) > 0.75 * len(requests)
    trainers_gain = trainers_gains[kept].mean()
    samplers_gain = np.mean([after[n].log_probs - before[n].log_probs for n in kept])
    print(f"{len(kept)} prompts: the trainer gained {trainers_gain:.4f}, the sampler {samplers_gain:.4f}")
    assert trainers_gain > 0.05  # and a merged sampler, whose weights are as they were, would gain nothing
    assert samplers_gain == pytest.approx(trainers_gain, rel=0.15)
