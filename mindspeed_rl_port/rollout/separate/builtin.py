"""The built-in sampler on a device of its own, and the sender of its weights."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.pairs import join_pair
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.families.lora import is_factor
from mindspeed_rl_port.rollout.backend import Assignment, Progress
from mindspeed_rl_port.rollout.builtin.sampler import Sampler
from mindspeed_rl_port.rollout.separate.backend import Outbox
from mindspeed_rl_port.rollout.separate.link import Link, own_host
from mindspeed_rl_port.weights.source import WeightSource


class _Pair:
    """The trainer's rank is 0, and the sampler is 1."""

    def __init__(self, device: Device, link: Link, rank: int) -> None:
        self.link = link
        self.group = join_pair(device, link.store, rank, own_host(), timedelta(seconds=link.timeout_s))

    def pass_on(self, tensors: Sequence[Tensor]) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        for work in [self.group.broadcast([tensor], options) for tensor in tensors]:
            work.wait()


class BuiltinSender:
    def __init__(self, device: Device, link: Link) -> None:
        self._pair = _Pair(device, link, 0)

    def send(self, bucket: Sequence[tuple[str, Tensor]]) -> None:
        self._pair.link.announce(bucket)
        self._pair.pass_on([tensor.contiguous() for _, tensor in bucket])

    def close(self) -> None:
        self._pair.group.abort()


class Decoder:
    """One thread does everything, in order. Each decoding step queues the next, behind any new orders."""

    def __init__(self, source: WeightSource, config: Config, device: Device, outbox: Outbox) -> None:
        self._sampler, self._device, self._outbox = Sampler(source, config, device.place), device, outbox
        self._thread = ThreadPoolExecutor(1, initializer=device.use_in_this_thread)
        self._handed_over: dict[int, int] = {}  # tokens, by ticket
        self._stop_ids: Sequence[int] = ()
        self._is_step_queued = False

    def connect(self, link: Link) -> None:
        self._pair = _Pair(self._device, link, 1)

    def load(self) -> None:
        self.abort()  # the cache goes with it
        self._thread.submit(self._load).result()

    def submit(self, assignments: Sequence[Assignment], stop_ids: Sequence[int]) -> None:
        self._stop_ids = stop_ids
        self._queue(self._step, assignments)

    def withdraw(self, tickets: Collection[int], episodes: Collection[int]) -> None:
        self._queue(self._sampler.withdraw, tickets, episodes)

    def abort(self) -> None:
        self._thread.submit(self._sampler.abort).result()

    def close(self) -> None:
        self.abort()

    def _load(self) -> None:
        for are_adapters, tensors in groupby(self._received(), lambda each: is_factor(each[0])):
            (self._sampler.load_adapters if are_adapters else self._sampler.load)(tensors)

    def _received(self) -> Iterator[tuple[str, Tensor]]:
        for infos in self._pair.link.buckets():
            place = self._device.place
            bucket = {name: torch.empty(shape, dtype=dtype, device=place) for name, shape, dtype in infos}
            self._pair.pass_on(list(bucket.values()))
            yield from bucket.items()

    def _queue(self, function: Callable[..., None], *args: Any) -> None:
        self._thread.submit(function, *args).add_done_callback(self._report_failure)

    def _report_failure(self, work: Future[None]) -> None:
        if error := work.exception():
            self._outbox.fail(error)

    def _step(self, assignments: Sequence[Assignment]) -> None:
        self._handed_over |= {each.ticket: 0 for each in assignments}
        finished = self._sampler.step(assignments, self._stop_ids, steps=1)
        unfinished = self._sampler.unfinished()
        for ticket, progress in (unfinished | finished).items():
            new, start = Progress(), self._handed_over[ticket]
            new.extend(progress.ids[start:], progress.log_probs[start:], progress.finished)
            new.stopped, new.routes = progress.stopped, progress.routes
            self._outbox.put(ticket, new)
        self._handed_over = {ticket: len(progress.ids) for ticket, progress in unfinished.items()}
        if unfinished and not self._is_step_queued:
            self._is_step_queued = True
            self._queue(self._go_on)

    def _go_on(self) -> None:
        self._is_step_queued = False
        if self._sampler.unfinished():
            self._step(())
