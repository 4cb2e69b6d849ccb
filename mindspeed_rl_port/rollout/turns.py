"""What the policy is asked and what it answers: token ids, never text."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from mindspeed_rl_port.packing.routes import Routes
from mindspeed_rl_port.packing.sample import Floats, Ints


@dataclass(frozen=True, eq=False)
class Request:
    context: Ints
    seed: int  # the tokens depend on this alone, never on the rank or on other requests
    greedy: bool = False
    max_tokens: int | None = None  # may lower sampling_config's
    stop: tuple[str, ...] = ()  # besides sampling_config's
    episode: int | None = None  # its turns share a rank and a cache, until it is dropped
    with_routes: bool = False  # only under routing_replay

    @property
    def context_key(self) -> bytes:
        """Equal for equal contexts, whatever their dtypes."""
        return self.context.astype("int32").tobytes()

    @property
    def digest(self) -> str:
        """Equal, in any process, for requests that the same response would answer."""
        terms = repr((self.seed, self.greedy, self.max_tokens, self.stop)).encode()
        return hashlib.sha256(terms + self.context_key).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Turn:
    """One call of the policy."""

    context: Ints
    ids: Ints  # as sampled, with the token that stopped it
    log_probs: Floats  # at the sampling temperature, before top-k, top-p and min-p
    versions: Ints  # of the weights that drew each token
    finish_reason: Literal["stop", "length", "paused"]  # a paused one is half written, and will go on
    routes: Routes | None = None  # of its context and ids, as they were in the pass that finished it
