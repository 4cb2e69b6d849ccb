"""What a rollout back end takes and gives: token ids, never text."""

from dataclasses import dataclass

from mindspeed_rl_port.packing.sample import Floats, Ints


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt. Completions come back in the order of the requests and their seeds."""

    prompt: Ints
    seeds: tuple[int, ...]  # one per sample
    greedy: bool = False


@dataclass(frozen=True, eq=False)
class Completion:
    ids: Ints  # with the stop token
    log_probs: Floats  # at the sampling temperature, before top-k, top-p and min-p
