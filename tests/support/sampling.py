"""Helpers for tests of the rollout handle and its back ends."""

import copy
import sys
from contextlib import contextmanager
from functools import partial
from itertools import count
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.models.architecture import published_tensors
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.rollout.turns import Request
from tests.support.tiny import Probe

STAND_INS = str(Path(__file__).parents[2] / "simulator" / "site")


class OnStandIn(Probe):
    def __init__(self, *args):
        sys.path.insert(0, STAND_INS)
        super().__init__(*args)
        (self.llm,) = sys.modules["vllm"].engines

    def rollout_weights(self):
        return {name: tensor.numpy() for name, tensor in self.llm.weights.whole().items()}

    def engine_field(self, name):
        return attrgetter(name)(self.llm)

    def break_reset(self):
        self.llm.resets_succeed = False


def loaded(actor, stop_ids=()):
    rollout = Rollout(actor.group, stop_ids)
    rollout.load(actor.weights(), actor.steps)
    return rollout


def large_update(actor):
    sample = Sample(0, np.arange(3, 35), np.array([5, 6, 7])).with_targets(advantage=1, sampler_log_prob=0)
    actor.update(weighted([sample], True), partial(policy_loss, rl=RLConfig(), kl_coef=0.0), lr=0.05)


@contextmanager
def chosen_experts(model):
    """What each layer of a transformers model hands its experts, as a list that the block's pass fills."""
    chosen = []
    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [layer.register_forward_pre_hook(lambda _, args: chosen.append(args[1])) for layer in layers]
    yield chosen
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def plain_routes(model, turn):
    with chosen_experts(model) as chosen:
        model(torch.tensor([[*turn.context, *turn.ids[:-1]]]))
    return np.sort(torch.stack(chosen, dim=1).numpy())


def plain_model(actor):
    """transformers with the actor's present weights."""
    weights = {name: torch.from_numpy(x) for name, x in actor.group.call_all("weights", "actor")[0].items()}
    return model_holding(weights, actor.architecture)


def model_holding(weights, architecture):
    kind = AutoModelForCausalLM._model_mapping[type(architecture)]
    model = kind.from_pretrained(None, config=copy.deepcopy(architecture), state_dict=weights).float()
    for name, view in published_tensors(model.state_dict(), model.config.model_type):
        if ".experts." in name:  # it does not stack those of a family whose files have them stacked
            view.copy_(weights[name])
    return model


def plain_policy(actor, temperature=0.7):
    """It gives the log-probs that each id was drawn from."""
    model = plain_model(actor)

    @torch.no_grad()
    def log_probs(context, ids):
        logits = model(torch.tensor([[*context, *ids[:-1]]])).logits[0, len(context) - 1 :]
        return (logits / temperature).log_softmax(1)

    log_probs.routes = partial(plain_routes, model)
    return log_probs


def ragged_requests(longest=40):
    """Five samples each of four contexts, in turn, with limits that end them at different steps."""
    limits = [longest, 3, None, 21, 1, 17, None]
    contexts = [np.arange(20, 20 + length) for length in (9, 1, 30, 4)]
    return [Request(contexts[seed % 4].copy(), seed, max_tokens=limits[seed % 7]) for seed in range(20)]


def assert_partial_responses_are_exact(actor, stop_ids=(7, 31)):
    """Responses go on past an update, a pause and a sleep that nobody announced. Needs max_tokens=40."""
    plain, rollout, requests = [plain_policy(actor)], loaded(actor, stop_ids), ragged_requests()
    tickets = list(map(rollout.submit, requests))
    turns = rollout.step()
    large_update(actor)
    plain.append(plain_policy(actor))
    rollout.load(actor.weights(), 1)
    turns |= rollout.step()
    rollout.pause()
    turns |= rollout.step()
    actor.infer([Sample(0, requests[0].context, requests[0].context)])
    while rollout.unfinished:
        turns |= rollout.step()
    requests.append(Request(requests[0].context, 99))  # alone, so that any other rank has nothing to do
    tickets.append(rollout.submit(requests[-1]))
    while rollout.unfinished:
        turns |= rollout.step()

    assert {tuple(np.unique(turn.versions)) for turn in turns.values()} == {(0,), (0, 1), (1,)}
    assert {turn.finish_reason for turn in turns.values()} == {"stop", "length"}
    for ticket, request in zip(tickets, requests, strict=True):
        turn, ids = turns[ticket], turns[ticket].ids.tolist()
        assert turn.context is request.context and not set(ids[:-1]) & set(stop_ids)
        assert turn.finish_reason == ("stop" if ids[-1] in stop_ids else "length")
        assert len(ids) == (request.max_tokens or 40) or (
            ids[-1] in stop_ids and len(ids) < (request.max_tokens or 40)
        )
        by_version = torch.stack([policy(request.context, ids) for policy in plain]).numpy()
        np.testing.assert_allclose(turn.log_probs, by_version[turn.versions, range(len(ids)), ids], atol=1e-4)


def assert_episodes_are_exact(actor, seed=0, with_routes=False):
    """Turns that continue, fork, run in parallel, start afresh and are given up, around an update.

    Returns each request with its turn and plain transformers' log-probs. Needs samples of 240 tokens.
    """
    random, plain, rollout = np.random.default_rng(seed), [plain_policy(actor)], loaded(actor, (7, 31))
    system, pending, done = random.integers(3, 90, 40), {}, []
    turns_left = dict.fromkeys(range(6), 6)

    def ask(episode, *parts):
        if turns_left[episode]:
            turns_left[episode] -= 1
            context, most = np.concatenate(parts)[:200], int(random.integers(1, 40))
            request = Request(
                context,
                int(random.integers(2**63)),
                max_tokens=most,
                episode=episode,
                with_routes=with_routes,
            )
            pending[rollout.submit(request)] = request

    for episode in turns_left:
        ask(episode, system, np.arange(3, 9 + episode // 2) + episode // 2)
    for number in count():
        if number in (1, 2, 5):  # running, or still waiting for a row
            ticket = list(pending)[-(number % 2)]
            rollout.withdraw(ticket)
            ask(pending[ticket].episode, pending.pop(ticket).context, [5])
        if number == 3:
            rollout.drop(0)
            pending = {ticket: request for ticket, request in pending.items() if request.episode != 0}
        if number == 4:
            large_update(actor)
            plain.append(plain_policy(actor))
            rollout.load(actor.weights(), 1)
        for ticket, turn in rollout.step().items():
            request, result = pending.pop(ticket), random.integers(3, 90, random.integers(1, 30))
            episode, whole, kind = request.episode, np.append(turn.context, turn.ids), len(done) % 6
            done.append((request, turn))
            kept = {1: len(turn.context) - 2, 2: len(whole) - len(turn.ids) // 2, 5: 0}.get(kind, len(whole))
            for branch in range(1 + (kind == 3)):
                ask(episode, whole[:kept], result, [branch + 3])
            if all(other.episode != episode for other in pending.values()):
                rollout.drop(episode)
        if not pending:
            break
    assert rollout.unfinished == 0 and len(done) > 24
    assert {version for _, turn in done for version in turn.versions} == {0, 1}
    rollout.cancel()
    checked = []
    for request, turn in done:
        places = range(len(turn.ids))
        expected = torch.stack([policy(turn.context, turn.ids) for policy in plain])[turn.versions, places]
        np.testing.assert_allclose(turn.log_probs, expected[places, turn.ids], atol=1e-4)
        if with_routes:
            np.testing.assert_array_equal(turn.routes.whole(), plain[turn.versions[-1]].routes(turn))
        checked.append((request, turn, expected))
    return checked
