"""Stop strings and ids on a running back end, against decoding every prefix of a response that has none."""

from dataclasses import replace

import numpy as np
from transformers import AutoTokenizer

from mindspeed_rl_port.rollout.backend import DECODING_STEPS
from mindspeed_rl_port.rollout.turns import Request
from tests.support.sampling import loaded

STOP_ID, STOP_STRINGS, MAX_TOKENS = 40, ["~", "<|im_start|>"], 24
SAMPLING = {"max_tokens": MAX_TOKENS, "ignore_eos": True, "stop": STOP_STRINGS, "stop_token_ids": [STOP_ID]}


def length_at_first_stop(tokenizer, ids, strings):
    lengths = range(1, len(ids) + 1)
    return next((n for n in lengths if any(string in tokenizer.decode(ids[:n]) for string in strings)), None)


def sampled_with_a_pause(actor, requests):
    rollout = loaded(actor)
    tickets, turns = list(map(rollout.submit, requests)), rollout.step()
    rollout.pause()
    while rollout.unfinished:
        turns |= rollout.step()
    return [turns[ticket] for ticket in tickets]


def assert_responses_end_at_their_stops(actor):
    """Needs SAMPLING. Each context holds the stops too, and each request then adds a string of its own."""
    tokenizer = AutoTokenizer.from_pretrained(actor.settings.load)
    context = np.array([STOP_ID, *tokenizer.encode("".join(STOP_STRINGS))])
    requests = [Request(context, seed) for seed in range(24)]
    turns = sampled_with_a_pause(actor, requests)
    for turn in turns:
        ids = turn.ids.tolist()
        assert STOP_ID not in ids[:-1] and len(turn.log_probs) == len(turn.versions) == len(ids)
        end = len(ids) if ids[-1] == STOP_ID else length_at_first_stop(tokenizer, ids, STOP_STRINGS)
        assert (len(ids), turn.finish_reason) == ((end, "stop") if end else (MAX_TOKENS, "length"))
    assert {STOP_ID, *context[1:]} <= {turn.ids[-1] for turn in turns}

    # Before the pause, across it, and on the last token that there is room for.
    whole = [pair for pair in zip(requests, turns, strict=True) if pair[1].finish_reason == "length"]
    cases = [(*pair, end) for pair, end in zip(whole, (5, DECODING_STEPS + 1, MAX_TOKENS), strict=False)]
    stopping = [
        replace(request, stop=(tokenizer.decode(turn.ids[end - 4 : end]),)) for request, turn, end in cases
    ]
    untouched, expected = whole[3]
    *stopped, beside = sampled_with_a_pause(actor, [*stopping, untouched])
    for turn, request, (_, longer, _) in zip(stopped, stopping, cases, strict=True):
        end = length_at_first_stop(tokenizer, longer.ids.tolist(), request.stop)
        assert (turn.ids.tolist(), turn.finish_reason) == (longer.ids[:end].tolist(), "stop")
        np.testing.assert_allclose(turn.log_probs, longer.log_probs[:end], atol=1e-4)
    assert [len(turn.ids) for turn in stopped] == [end for *_, end in cases]
    assert beside.ids.tolist() == expected.ids.tolist()
