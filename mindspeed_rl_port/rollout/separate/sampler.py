"""The controller's end of one separate sampler, through its deaths and restarts. No method waits long."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from mindspeed_rl_port.cluster.remote import RemoteGroup
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.rollout.separate.link import Address, abandon
from mindspeed_rl_port.rollout.separate.worker import News, Orders


class State(Enum):
    STARTING = auto()
    EMPTY = auto()  # it has had no weights yet
    LOADING = auto()
    READY = auto()
    LOST = auto()


class RemoteSampler:
    def __init__(self, number: int, start: Callable[[int], RemoteGroup], timeout_s: float) -> None:
        self.number, self._start, self._timeout_s = number, start, timeout_s
        self.losses = 0  # since it last finished a response
        self.start()

    def start(self) -> None:
        self._group, self.state, self.orders = self._start(self.number), State.STARTING, Orders()
        self.error: Exception | None = None  # why it is lost
        self._address: Address | None = None
        self._silent_s = 0.0  # that it has had requests and drawn no token

    @property
    def is_called(self) -> bool:
        return self.state is not State.LOST and not self._group.usable

    @property
    def has_orders(self) -> bool:
        return self.orders != Orders()

    def send_orders(self) -> None:
        self._group.begin("exchange", [(self.orders,)])
        self.orders = Orders()

    def begin_load(self, address: Address | None) -> None:
        self._address, self.state = address or self._address, State.LOADING
        self._group.begin("load", [(address,)])

    def begin_close(self) -> None:
        self._group.begin("close", [()])

    def listen(self, wait_s: float) -> News | None:
        """Follows the call that has begun."""
        try:
            replies: list[Any] | None = self._group.poll(wait_s)
        except (RunError, UserError) as error:
            self.give_up(error)
            return None
        if replies is None:
            return None
        self.state = State.EMPTY if self.state is State.STARTING else State.READY
        news: News | None = replies[0]
        if news:
            self._check_progress(news)
        return news

    def give_up(self, error: Exception) -> None:
        if self.state is State.LOST:
            return
        was_loading, self.state, self.error = self.state is State.LOADING, State.LOST, error
        self.losses += 1
        if was_loading and self._address:
            abandon(self._address)
        self._group.kill()

    def kill(self) -> None:
        self.state = State.LOST
        self._group.kill()

    def _check_progress(self, news: News) -> None:
        """A sampler whose decoding hangs still answers."""
        tokens = news.tokens.values()
        self._silent_s = 0 if any(new.ids for new in tokens) else self._silent_s + news.busy_s
        if any(new.finished for new in tokens):
            self.losses = 0
        if self._silent_s > self._timeout_s:
            advice = "If it is only slow, raise megatron_training.hang_timeout_minutes."
            self.give_up(RunError(f"It drew no token for {self._timeout_s:g} s. {advice}"))
