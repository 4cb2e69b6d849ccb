"""On the same model and tokens, our losses and their gradients equal those of TRL's own trainers."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from mindspeed_rl_port.algorithms.losses import dpo_loss, policy_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.engine.engine import as_tokens
from mindspeed_rl_port.verify.compare import ragged_batch
from tests.oracles.plain_algorithms import distribution, language_model
from tests.support.tiny import VOCAB, model_folder

SAMPLES = ragged_batch([(5, [3, 9]), (2, [1, 6]), (7, [4, 4])], VOCAB)
ADVANTAGES = (2.0, -0.5, 1.0, 0.3, -1.0, 1.5)  # not centred, or the loss would be mostly rounding
MAX_TOKENS = 12


@pytest.fixture
def common(tmp_path, monkeypatch):
    monkeypatch.setattr("trl.trainer.base_trainer._BaseTrainer._send_telemetry", lambda self: None)
    return {
        "output_dir": tmp_path,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "activation_checkpointing": False,
    }


def log_probs(model):
    return [distribution(model, sample.prompt.tolist(), sample.response.tolist())[0] for sample in SAMPLES]


def padded(rows, side="right"):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)


def assert_equal(trainer, inputs, our_loss, samples):
    trainer.model.eval()
    theirs = trainer.compute_loss(trainer.model, inputs)
    model = language_model(model_folder())
    outputs = torch.cat(log_probs(model))
    ours = our_loss(as_tokens(samples, outputs, torch.zeros_like(outputs)))["loss"]
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    gradients = (
        torch.autograd.grad(loss, list(m.parameters()))
        for loss, m in ((ours, model), (theirs, trainer.model))
    )
    for our, their in zip(*gradients, strict=True):
        assert (our - their).norm() <= 1e-4 * their.norm()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"loss_type": "grpo"}, {"token_level_loss": False}),
        (
            {"loss_type": "dapo", "epsilon_high": 0.28},
            {"clip_higher_enable": True, "clip_ratio_low": 0.2, "clip_ratio_high": 0.28},
        ),
        (
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
            {"policy_loss": "gspo", "token_level_loss": False},
        ),
        ({"loss_type": "dr_grpo"}, {"adv_estimator": "dr_grpo"}),
        (
            {"loss_type": "cispo", "epsilon_high": 1.3},
            {"policy_loss": "cispo", "clip_higher_enable": True, "clip_ratio_low": 1, "clip_ratio_high": 0.3},
        ),
    ],
    ids=["grpo", "dapo", "gspo", "dr-grpo", "cispo"],
)
def test_policy_losses(common, theirs, ours):
    rng, rl = np.random.default_rng(0), RLConfig(**ours)
    samples = [
        sample.with_targets(
            advantage=advantage,
            old_log_prob=now.detach().numpy() + rng.normal(0, 0.4, len(now)),
            ref_log_prob=now.detach().numpy() + rng.normal(0, 0.4, len(now)),
            sampler_log_prob=0,
        )
        for sample, advantage, now in zip(
            SAMPLES, ADVANTAGES, log_probs(language_model(model_folder())), strict=True
        )
    ]
    settings = GRPOConfig(
        beta=0.1, use_bias_correction_kl=False, max_completion_length=MAX_TOKENS, **theirs, **common
    )
    trainer = GRPOTrainer(
        str(model_folder()), lambda **unused: 0, settings, Dataset.from_list([{"prompt": "a"}] * 8)
    )
    inputs = {
        "prompt_ids": padded([s.prompt for s in samples], "left"),
        "prompt_mask": padded([np.ones_like(s.prompt) for s in samples], "left"),
        "completion_ids": padded([s.response for s in samples]),
        "completion_mask": padded([np.ones_like(s.response) for s in samples]),
        "advantages": torch.tensor([s.targets["advantage"][0] for s in samples]),
        "old_per_token_logps": padded([s.targets["old_log_prob"] for s in samples]),
        "ref_per_token_logps": padded([s.targets["ref_log_prob"] for s in samples]),
        "num_items_in_batch": torch.tensor(sum(len(s.response) for s in samples)),
    }
    samples = weighted(samples, rl.token_level_loss, MAX_TOKENS if rl.adv_estimator == "dr_grpo" else 0)
    assert_equal(trainer, inputs, lambda tokens: policy_loss(tokens, rl, kl_coef=0.1), samples)


@pytest.mark.parametrize("kind", ["sigmoid", "hinge", "ipo"])
def test_dpo_losses(common, kind):
    reference = language_model(model_folder(seed=1))
    samples = [
        sample.with_targets(ref_log_prob=values.detach().numpy(), weight=1 / 3)
        for sample, values in zip(SAMPLES, log_probs(reference), strict=True)
    ]
    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    trainer = DPOTrainer(
        str(model_folder()), reference, DPOConfig(loss_type=[kind], beta=0.3, **common), train_dataset=rows
    )
    pairs = [
        {
            "prompt_ids": won.prompt.tolist(),
            "chosen_ids": won.response.tolist(),
            "rejected_ids": lost.response.tolist(),
        }
        for won, lost in zip(SAMPLES[::2], SAMPLES[1::2], strict=True)
    ]
    assert_equal(
        trainer, trainer.data_collator(pairs), lambda tokens: dpo_loss(tokens, kind, 0.3, 0), samples
    )
