"""The algorithms as their papers give them, on transformers, one sequence at a time.

No training code of the package is used here. Each `replay_*` follows a recorded run with its own weights and
optimizer, from the same tokens, and asserts that every gradient of every step agrees. The on-policy
replay also keeps each version of the weights, and checks each token's logged log-prob against its version.
"""

import copy
import math
import statistics
from itertools import groupby

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from mindspeed_rl_port.verify.errors import gradient_errors
from tests.oracles.with_peft import add_adapters, trained_weights

TOLERANCE = 1e-4


def language_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def classifier(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32, num_labels=1)


def distribution(model, prompt, response, temperature=1.0):
    """The response's log-probs and entropies."""
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    policy = torch.distributions.Categorical(logits=logits / temperature)
    return policy.log_prob(torch.tensor(response)), policy.entropy()


def values(critic, prompt, response):
    hidden = critic.model(torch.tensor([prompt + response])).last_hidden_state
    return critic.score(hidden)[0, len(prompt) - 1 : -1, 0]


def over_turns(function, model, row, *others):
    """Each turn of a logged row runs alone, and their outputs are put end to end."""
    outputs = [function(model, t["prompt_ids"], t["response_ids"], *others) for t in row.get("turns", [row])]
    return torch.cat(outputs) if function is values else list(map(torch.cat, zip(*outputs, strict=True)))


def average(sequences, token_level):
    return torch.cat(sequences).mean() if token_level else torch.stack([s.mean() for s in sequences]).mean()


def assert_same_gradients(step, model):
    plain = {name: weight.grad for name, weight in trained_weights(model).items()}
    assert step["gradients"].keys() == plain.keys()
    for name, gradient in plain.items():  # an A has none while its B is zero, nor has an unused expert
        is_new = ".lora_A." in name and not step["before"][name.replace("_A.", "_B.")].any()
        assert gradient.any() or is_new or (".experts." in name and ".lora_" in name), name
    errors = gradient_errors(step["gradients"], plain)
    assert {name: error for name, error in errors.items() if not error <= TOLERANCE} == {}
    return max(errors.values())


class Learner:
    def __init__(self, model, settings, recorded_steps):
        self.model, self.settings, self.recorded, self.losses = model, settings, recorded_steps, []
        if settings.has_adapters:  # A is drawn, so only the run knows it
            first = recorded_steps[0]["before"]
            assert not any(first[name].any() for name in first if ".lora_B." in name)
            add_adapters(model, settings.lora, first)
        matrices, vectors = (
            [w for w in trained_weights(model).values() if (w.ndim == 1) == flat] for flat in (False, True)
        )
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
        self.optimizer = torch.optim.AdamW(
            groups,
            settings.optimizer.lr,
            eps=settings.optimizer.adam_eps,
            weight_decay=settings.optimizer.weight_decay,
        )

    def step(self, loss):
        recorded = self.recorded.pop(0)
        self.optimizer.zero_grad()
        loss.backward()
        print(f"worst gradient error {assert_same_gradients(recorded, self.model):.1e}")
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.optimizer.clip_grad)
        self.optimizer.step()
        for name, weight in trained_weights(self.model).items():
            torch.testing.assert_close(torch.from_numpy(recorded["after"][name]), weight, rtol=0, atol=1e-5)
        self.losses.append(loss.item())

    def assert_logged(self, loss):
        assert loss == pytest.approx(statistics.mean(self.losses), rel=TOLERANCE, abs=1e-6)
        self.losses.clear()


def kl(log_prob, reference, form):
    if form == "kl":
        return log_prob - reference
    ratio = (reference - log_prob).exp()
    return (ratio - ratio.log() - 1).clamp(max=10)


def add_group_advantages(groups, scaled):
    """Shao et al., 2024, section 4.1.2. Dr. GRPO does not scale them."""
    for group in groups:
        totals = [row["rewards"].sum().item() for row in group]
        for row, total in zip(group, totals, strict=True):
            deviation = statistics.stdev(totals) if len(group) > 1 else 0
            row["advantage"] = (total - statistics.mean(totals)) / (deviation + 1e-6 if scaled else 1)


def add_gae(rows, gamma, lam):
    """Schulman et al., 2016, equation 16, as the sum that it is. Then whitened over the batch."""
    for row in rows:
        value = [*row["value"].tolist(), 0.0]
        deltas = [
            reward + gamma * value[t + 1] - value[t] for t, reward in enumerate(row["rewards"].tolist())
        ]
        row["advantage"] = torch.tensor(
            [
                sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:]))
                for t in range(len(deltas))
            ]
        )
        row["return"] = row["advantage"] + row["value"]
    every = torch.cat([row["advantage"] for row in rows])
    for row in rows:
        row["advantage"] = (row["advantage"] - every.mean()) / (every.var() + 1e-8).sqrt()


@torch.no_grad()
def teacher_distribution(teacher, prompt, response, temperature):
    """An id that it has no embedding for is read as its last."""
    prompt, response = ([min(i, teacher.config.vocab_size - 1) for i in ids] for ids in (prompt, response))
    return distribution(teacher, prompt, response, temperature)


def add_teaching(rows, config, logged):
    """The sampled reverse KL as an advantage, held constant."""
    teacher, temperature = (
        language_model(config.roles["teacher"].load),
        config.generate.sampling_config.temperature,
    )
    for row in rows:
        row["to teacher"] = row["old"] - over_turns(teacher_distribution, teacher, row, temperature)[0]
        row["advantage"] = row["advantage"] - config.rl.distill_coef * row["to teacher"]
        assert row["reverse_kl"] == pytest.approx(row["to teacher"].mean().item(), abs=TOLERANCE)
    mean = torch.cat([row["to teacher"] for row in rows]).mean().item()
    assert logged["distill/reverse_kl"] == pytest.approx(mean, rel=TOLERANCE)


def importance_weight(row, rl):
    """Truncated as in Yao et al., 2025, and masked as IcePop does (Ling Team, 2025)."""
    if not rl.importance_sampling_cap and not rl.importance_sampling_range:
        return 1
    low, high = rl.importance_sampling_range or (0, math.inf)
    ratios = (row["old"].exp() / row["sampler"].exp()).tolist()
    return torch.tensor([min(r, rl.importance_sampling_cap or r) if low <= r <= high else 0 for r in ratios])


def policy_objective(actor, rows, rl, temperature, kl_coef, fixed_length):
    low, high = (rl.clip_ratio_low, rl.clip_ratio_high) if rl.clip_higher_enable else [rl.clip_ratio] * 2
    gains = []
    for row in rows:
        log_prob, entropy = over_turns(distribution, actor, row, temperature)
        ratio = (log_prob - row["old"]).exp()
        if rl.policy_loss == "gspo":  # Zheng et al., 2025, equation 7
            ratio = ratio.prod() ** (1 / len(ratio))
            if rl.importance_sampling_cap or rl.importance_sampling_range:  # equation 14, as tokens differ
                ratio = ratio.detach() * (log_prob - log_prob.detach()).exp()
        gain = torch.minimum(ratio * row["advantage"], ratio.clamp(1 - low, 1 + high) * row["advantage"])
        if rl.policy_loss == "cispo":  # MiniMax, 2025, equation 4
            gain = ratio.detach().clamp(1 - low, 1 + high) * row["advantage"] * log_prob
        gain = importance_weight(row, rl) * gain + rl.entropy_coeff * entropy
        gains.append(gain - kl_coef * kl(log_prob, row["ref"], rl.kl_penalty) if kl_coef else gain)
    if fixed_length:
        return torch.cat(gains).sum() / (len(rows) * fixed_length)
    return average(gains, rl.token_level_loss)


def value_error(critic, rows, rl):
    errors = []
    for row in rows:
        value = over_turns(values, critic, row)
        clipped = row["value"] + (value - row["value"]).clamp(-rl.cliprange_value, rl.cliprange_value)
        errors.append(torch.maximum((value - row["return"]) ** 2, (clipped - row["return"]) ** 2) / 2)
    return average(errors, rl.token_level_loss)


def start_critic(config, steps):
    model = classifier(config.roles["critic"].load)
    if config.roles["critic"].load == config.actor.load:  # the head is new, so only the run knows it
        model.score.weight.data = torch.from_numpy(steps[0]["before"]["score.weight"]).clone()
    return Learner(model, config.roles["critic"], steps)


@torch.no_grad()
def add_experience(row, actor, reference, critic, config, kl_coef):
    temperature = config.generate.sampling_config.temperature
    row["old"] = over_turns(distribution, actor.model, row, temperature)[0]
    row["rewards"] = torch.zeros(len(row["old"]), dtype=torch.float64)
    row["rewards"][-1] = row["reward"]
    if reference:
        row["ref"] = over_turns(distribution, reference, row, temperature)[0]
        row["kl"] = kl(row["old"], row["ref"], config.rl.kl_penalty)
    if config.rl.use_kl_in_reward:
        row["rewards"] -= kl_coef * row["kl"]
    if critic:
        row["value"] = over_turns(values, critic.model, row)


@torch.no_grad()
def check_sampling(row, history, config):
    """`history[v]` is the model after v iterations. Adds each token's logged log-prob and lag to the row."""
    turns, temperature = row.get("turns", [row]), config.generate.sampling_config.temperature
    assert all(turn["versions"] == sorted(turn["versions"]) for turn in turns)
    versions = torch.tensor([version for turn in turns for version in turn["versions"]])
    row["sampler"] = torch.tensor([value for turn in turns for value in turn["sampler_log_probs"]])
    row["lag"] = len(history) - 1 - versions
    assert 0 <= row["lag"].min() <= row["lag"].max() <= config.rl.max_staleness, row["lag"]
    plain = row["old"]
    for version in versions[row["lag"] > 0].unique().tolist():
        older = over_turns(distribution, history[version], row, temperature)[0]
        plain = torch.where(versions == version, older, plain)
    error = (row["sampler"] - plain).abs().max().item()
    assert error <= TOLERANCE, f"a logged log-prob is {error:.1e} from that of its logged version"
    row["sampler_error"] = error


def replay_on_policy(config, run):
    """Returns each iteration's rows, with what the replay has added to them."""
    rl, temperature, kl_coef = config.rl, config.generate.sampling_config.temperature, config.rl.init_kl_coef
    actor = Learner(language_model(config.actor.load), config.actor, run.steps("actor"))
    critic = start_critic(config, run.steps("critic")) if config.algorithm == "ppo" else None
    reference = language_model(config.run.ref_model or config.actor.load) if kl_coef else None
    dr_grpo = rl.adv_estimator == "dr_grpo"
    fixed_length = dr_grpo and (rl.max_total_response_length or config.generate.sampling_config.max_tokens)
    history, replayed = [], {}
    for iteration in range(1, config.run.train_iters + 1):
        rows, logged = run.rollouts(iteration), run.metrics[iteration]
        history.append(copy.deepcopy(actor.model))
        replayed[iteration] = rows
        groups = [list(group) for _, group in groupby(rows, lambda row: row["group"])]
        for row in rows:
            add_experience(row, actor, reference, critic, config, kl_coef)
            check_sampling(row, history, config)
        print(f"worst log-prob error {max(row['sampler_error'] for row in rows):.1e}")
        add_gae(rows, rl.gamma, rl.lam) if critic else add_group_advantages(groups, not dr_grpo)
        if "teacher" in config.roles:
            add_teaching(rows, config, logged)
        size = rl.mini_batch_size
        batches = [[row for g in groups[i : i + size] for row in g] for i in range(0, len(groups), size)]
        if critic:
            for batch in batches * rl.epochs:
                critic.step(value_error(critic.model, batch, rl))
            critic.assert_logged(logged["critic/vf_loss"])
        if iteration > rl.critic_warmup:
            in_loss = 0 if rl.use_kl_in_reward else kl_coef
            for batch in batches * rl.epochs:
                actor.step(-policy_objective(actor.model, batch, rl, temperature, in_loss, fixed_length))
            actor.assert_logged(logged["actor/loss"])
        if rl.kl_ctrl_type == "adaptive":  # Ziegler et al., 2019, section 2.2
            assert logged["actor/kl_coef"] == pytest.approx(kl_coef)
            error = torch.cat([row["kl"] for row in rows]).mean() / rl.kl_target - 1
            kl_coef *= 1 + error.clamp(-0.2, 0.2).item() * len(rows) / rl.kl_horizon
    assert not actor.recorded
    assert not critic or not critic.recorded
    return replayed


def dpo_objective(model, reference, pairs, beta):
    """Rafailov et al., 2023, equation 7. A pair is the ids of a prompt and of two responses."""

    def reward(*ids):
        return beta * (distribution(model, *ids)[0] - distribution(reference, *ids)[0].detach()).sum()

    margins = torch.stack([reward(prompt, won) - reward(prompt, lost) for prompt, won, lost in pairs])
    return -margins.sigmoid().log().mean(), (margins > 0).float().mean()


def sft_objective(model, conversations, token_level=True):
    """A conversation is a list of (ids, whether they are the assistant's). The loss is transformers' own."""
    losses, counts = [], []
    for turns in conversations:
        ids = [token for tokens, _ in turns for token in tokens]
        labels = [token if learnt else -100 for tokens, learnt in turns for token in tokens]
        losses.append(model(torch.tensor([ids]), labels=torch.tensor([labels])).loss)
        counts.append(len(labels) - labels.count(-100) if token_level else 1)
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def replay_offline(config, run, objective):
    """`objective(model)` is the loss of the batch that every iteration takes. Returns the model's history."""
    actor = Learner(language_model(config.actor.load), config.actor, run.steps("actor"))
    history = [copy.deepcopy(actor.model)]
    for iteration in range(1, config.run.train_iters + 1):
        actor.step(objective(actor.model))
        actor.assert_logged(run.metrics[iteration]["actor/loss"])
        history.append(copy.deepcopy(actor.model))
    assert not actor.recorded
    return history
