"""The losses. Targets: `weight` is a token's weight in the loss, `share` is 1 / the mini-batch's tokens."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from mindspeed_rl_port.algorithms.importance import importance_weights, ratio_of, sampler_disagreement
from mindspeed_rl_port.algorithms.kl import kl_estimate
from mindspeed_rl_port.algorithms.tokens import Tokens
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.errors import UserError

# Takes the old policy's log-probs. Returns each token's loss, and whether it was clipped.
Surrogate = Callable[[Tokens, Tensor, RLConfig], tuple[Tensor, Tensor]]


def _clipped(ratio: Tensor, advantage: Tensor, rl: RLConfig) -> tuple[Tensor, Tensor]:
    low, high = rl.clip_range
    plain, bounded = -advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high)
    loss = torch.maximum(plain, bounded)
    if rl.clip_ratio_dual:
        loss = torch.where(advantage < 0, torch.minimum(loss, -advantage * rl.clip_ratio_dual), loss)
    return loss, bounded > plain


def _ppo(tokens: Tokens, old: Tensor, rl: RLConfig) -> tuple[Tensor, Tensor]:
    return _clipped(ratio_of(tokens.output - old), tokens.targets["advantage"], rl)


def _gspo(tokens: Tokens, old: Tensor, rl: RLConfig) -> tuple[Tensor, Tensor]:
    """The response's ratio in value, with each token's own gradient, so advantages may differ by token."""
    fixed = tokens.output.detach()
    log_ratio = tokens.per_token(tokens.mean_per_response(fixed - old)) + (tokens.output - fixed)
    return _clipped(ratio_of(log_ratio), tokens.targets["advantage"], rl)


def _cispo(tokens: Tokens, old: Tensor, rl: RLConfig) -> tuple[Tensor, Tensor]:
    low, high = rl.clip_range
    ratio = ratio_of(tokens.output.detach() - old)
    bounded = ratio.clamp(1 - low, 1 + high)
    return -bounded * tokens.targets["advantage"] * tokens.output, bounded != ratio


def _users_own(tokens: Tokens, old: Tensor, rl: RLConfig) -> tuple[Tensor, Tensor]:
    """Called on one response at a time, so it cannot depend on how the batch was split."""
    function, lengths = load_function(rl.policy_loss), tokens.lengths.tolist()
    columns = (column.split(lengths) for column in (tokens.output, old, tokens.targets["advantage"]))
    losses = [function(*response) for response in zip(*columns, strict=True)]
    if [getattr(loss, "shape", None) for loss in losses] != [(length,) for length in lengths]:
        raise UserError(
            f"rl_config.policy_loss: {rl.policy_loss} must return a tensor with one loss per token."
        )
    return torch.cat(losses), torch.zeros_like(old)


_SURROGATES: dict[str, Surrogate] = {"ppo": _ppo, "gspo": _gspo, "cispo": _cispo}


def policy_loss(tokens: Tokens, rl: RLConfig, kl_coef: float) -> dict[str, Tensor]:
    targets, log_prob = tokens.targets, tokens.output
    weight, share = targets["weight"], targets["share"]
    old = targets.get("old_log_prob", log_prob.detach())  # absent if this is the iteration's only step
    surrogate, clipped = _SURROGATES.get(rl.policy_loss, _users_own)(tokens, old, rl)
    sampler_gap = old - targets["sampler_log_prob"]
    terms = sampler_disagreement(sampler_gap, targets)
    if rl.importance_sampling_cap or rl.importance_sampling_range:
        correction, sums = importance_weights(sampler_gap, share, rl)
        surrogate, terms = surrogate * correction, terms | sums
    terms |= {
        "actor/pg_loss": (weight * surrogate).sum(),
        "actor/pg_clipfrac": (share * clipped).sum(),
        "actor/ppo_kl": (share * (old - log_prob)).sum(),
        "actor/entropy": (share * tokens.entropy).sum(),
    }
    loss = terms["actor/pg_loss"]
    if rl.entropy_coeff:
        loss = loss - rl.entropy_coeff * (weight * tokens.entropy).sum()
    if kl_coef:
        kl = kl_estimate(log_prob, targets["ref_log_prob"], rl.kl_penalty)
        terms["actor/kl_loss"] = (weight * kl).sum()
        loss = loss + kl_coef * terms["actor/kl_loss"]
    return {"loss": loss, **terms}


def value_loss(tokens: Tokens, clip_range: float) -> dict[str, Tensor]:
    targets, value = tokens.targets, tokens.output
    bounded = value.clamp(targets["old_value"] - clip_range, targets["old_value"] + clip_range)
    plain_error, bounded_error = ((each - targets["returns"]).square() for each in (value, bounded))
    loss = (targets["weight"] * torch.maximum(plain_error, bounded_error)).sum() / 2
    clipped = (targets["share"] * (bounded_error > plain_error)).sum()
    return {"loss": loss, "critic/vf_loss": loss, "critic/vf_clipfrac": clipped}


def sft_loss(tokens: Tokens) -> dict[str, Tensor]:
    return {"loss": -(tokens.targets["weight"] * tokens.output).sum()}


def dpo_loss(tokens: Tokens, kind: str, beta: float, label_smoothing: float) -> dict[str, Tensor]:
    """Responses alternate: chosen, rejected. Here `weight` is 1 / the mini-batch's pairs."""
    reduce = tokens.mean_per_response if kind == "ipo" else tokens.sum_per_response
    chosen, rejected = reduce(tokens.output - tokens.targets["ref_log_prob"]).view(-1, 2).unbind(1)
    margin = chosen - rejected
    match kind:
        case "sigmoid":
            right, wrong = logsigmoid(beta * margin), logsigmoid(-beta * margin)
            losses = -(1 - label_smoothing) * right - label_smoothing * wrong
        case "hinge":
            losses = (1 - beta * margin).relu()
        case _:
            losses = (margin - 1 / (2 * beta)).square()
    weight = tokens.mean_per_response(tokens.targets["weight"])[::2]
    per_pair = {
        "loss": losses,
        "lm loss": losses,
        "rewards/accuracies": margin > 0,
        "rewards/margins": beta * margin,
        "rewards/chosen": beta * chosen,
        "rewards/rejected": beta * rejected,
    }
    return {name: (weight * values).sum() for name, values in per_pair.items()}
