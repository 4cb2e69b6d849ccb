"""Runs under routing replay, and a sampler whose routers choose other experts than the trainer's would."""

from dataclasses import replace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer

from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.rollout.builtin.lean_model import LeanModel
from mindspeed_rl_port.rollout.handle import complete
from mindspeed_rl_port.rollout.turns import Request
from tests.support.recorded_run import RecordingWorker
from tests.support.sampling import large_update, plain_model, plain_routes
from tests.support.tiny import FAMILIES, tiny_fields

WITH_EXPERTS = [family for family in FAMILIES if shape_of(tiny_fields(family)).experts]


class Contrary(TorchFunctionMode):
    """Under it, a router of transformers takes the experts with the lowest scores."""

    def __init__(self, experts):
        super().__init__()
        self._experts = experts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_choice = function is torch.topk and args[0].shape[1:] == (self._experts,)
        return function(*args, **(kwargs or {}), **({"largest": False} if is_choice else {}))


def make_samplers_contrary():
    hidden = LeanModel.hidden

    def contrary_hidden(model, *args):
        with Contrary(model.shape.experts):
            return hidden(model, *args)

    LeanModel.hidden = contrary_hidden


class WithContrarySampler(RecordingWorker):
    def __init__(self, *args, **named):
        make_samplers_contrary()
        super().__init__(*args, **named)


def assert_routes_outlast_stops_and_updates(actor, rollout):
    """Needs responses of 100 tokens. Each turn has the routes of the weights that finished it."""
    tokenizer, contexts = (
        AutoTokenizer.from_pretrained(actor.settings.load),
        [np.arange(3, 60), np.arange(20, 25)],
    )
    requests = [Request(contexts[seed % 2], seed, with_routes=seed < 3) for seed in range(4)]
    models, tickets = [plain_model(actor)], list(map(rollout.submit, requests))
    turns = rollout.step()
    rollout.pause()
    large_update(actor)
    models.append(plain_model(actor))
    rollout.load(actor.weights(), 1)
    while rollout.unfinished:
        turns |= rollout.step()
    (whole,) = complete(rollout, requests[:1])
    (stopped,) = complete(rollout, [replace(requests[0], stop=(tokenizer.decode(whole.ids[30:34]),))])
    assert stopped.finish_reason == "stop" and stopped.ids.tolist() == whole.ids[: len(stopped.ids)].tolist()
    assert len(stopped.ids) == len(stopped.log_probs) == len(stopped.versions) <= 34
    assert turns[tickets[3]].routes is None
    assert rollout.is_separate or set(turns[tickets[0]].versions) == {0, 1}
    for turn in (*map(turns.get, tickets[:3]), whole, stopped):
        assert turn.routes.whole().dtype == np.uint8
        np.testing.assert_array_equal(turn.routes.whole(), plain_routes(models[turn.versions[-1]], turn))
    assert (plain_routes(models[0], whole) != whole.routes.whole()).any(), "the versions route alike"
