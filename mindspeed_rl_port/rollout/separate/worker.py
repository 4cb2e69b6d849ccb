"""A separate sampler's process. It decodes between the controller's calls."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.environment import prepare_environment
from mindspeed_rl_port.devices.select import activate
from mindspeed_rl_port.rollout.backend import Assignment, Progress
from mindspeed_rl_port.rollout.separate.backend import Outbox, SeparateBackend
from mindspeed_rl_port.rollout.separate.builtin import Decoder
from mindspeed_rl_port.rollout.separate.link import Address, Link
from mindspeed_rl_port.rollout.separate.vllm import AsyncVllm
from mindspeed_rl_port.weights.source import WeightSource

# For a response to finish, before a reply. New requests wait no longer to join a sampler that is at work.
REPLY_WAIT_S = 0.05


@dataclass
class Orders:
    """What the controller has yet to tell a sampler, in the order in which it is done."""

    abort: bool = False
    withdrawn: set[int] = field(default_factory=set)  # tickets
    dropped: set[int] = field(default_factory=set)  # episodes
    assignments: list[Assignment] = field(default_factory=list)


class News(NamedTuple):
    """Since the last reply."""

    tokens: dict[int, Progress]
    busy_s: float


class SamplerWorker:
    def __init__(
        self, config: Config, source: WeightSource, stop_ids: list[int], kind: str, *_: object
    ) -> None:
        prepare_environment(config, kind)
        self._stop_ids, self._timeout_s = stop_ids, 60 * config.run.hang_timeout_minutes
        self._outbox = Outbox()
        self.backend: SeparateBackend
        if config.generate.backend == "vllm":  # its workers take the devices, and this process takes none
            self.backend = AsyncVllm(source.config, config, kind, self._outbox)
        else:
            self.backend = Decoder(source, config, activate(kind, config.run.npu_deterministic), self._outbox)

    def load(self, address: Address | None) -> None:
        """The first load comes with the address of the trainer's rank that serves this sampler."""
        if address:
            self.backend.connect(Link(self._timeout_s, address))
        self.backend.load()

    def exchange(self, orders: Orders) -> News:
        if orders.abort:
            self.backend.abort()
            self._outbox.forget()
        if orders.withdrawn or orders.dropped:
            self._outbox.forget(orders.withdrawn)
            self.backend.withdraw(orders.withdrawn, orders.dropped)
        if assignments := [each for each in orders.assignments if each.ticket not in orders.withdrawn]:
            self._outbox.expect(each.ticket for each in assignments)
            self.backend.submit(assignments, self._stop_ids)
        return News(*self._outbox.take(REPLY_WAIT_S))

    def close(self) -> None:
        self.backend.close()
