"""The trainer's side of the weight transfer. A sampler that dies or hangs costs only its own link."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.memory.working_sizes import SENT_BUCKET_BYTES, in_buckets
from mindspeed_rl_port.rollout.separate.backend import WeightSender
from mindspeed_rl_port.rollout.separate.builtin import BuiltinSender
from mindspeed_rl_port.rollout.separate.link import Address, Link
from mindspeed_rl_port.rollout.separate.vllm import VllmSender
from mindspeed_rl_port.weights.source import WeightSource

# Of hang_timeout_minutes, for one bucket. The trainer and the other samplers must outlast the wait.
PATIENCE = 0.25
LOOK_INTERVAL_S = 0.1  # for the controller's word that a sampler is gone
Stream = Callable[[], Iterable[tuple[str, Tensor]]]


class _Channel:
    """To one sampler. Each send has a thread of its own, which can be left behind."""

    def __init__(self, timeout_s: float, connect: Callable[[Link], WeightSender], device: Device) -> None:
        self._link, self._connect, self._device = Link(timeout_s), connect, device
        self.address = self._link.address
        self._lookout = Link(timeout_s, self.address)  # an end that waits for a key can do nothing else
        self._sender: WeightSender | None = None

    def begin(self, bucket: Sequence[tuple[str, Tensor]]) -> None:
        self._sent: Future[None] = Future()
        self._deadline = time.monotonic() + self._link.timeout_s
        threading.Thread(target=self._send, args=(bucket, self._sent), daemon=True).start()

    def finish(self) -> str | None:
        """Returns the cause of a failure."""
        while not wait([self._sent], LOOK_INTERVAL_S).done:
            if self._lookout.is_abandoned:
                return "the controller gave it up"
            if time.monotonic() > self._deadline:
                return f"it took no bucket for {self._link.timeout_s:g} s"
        return repr(error) if (error := self._sent.exception()) else None

    def close(self) -> None:
        if self._sender:
            with suppress(RuntimeError):  # its peer is gone
                self._sender.close()
        self._link.close()

    def _send(self, bucket: Sequence[tuple[str, Tensor]], sent: Future[None]) -> None:
        try:
            self._device.use_in_this_thread()
            self._sender = self._sender or self._connect(self._link)
            (self._sender.send if bucket else self._link.announce)(bucket)
            sent.set_result(None)
        except Exception as error:
            sent.set_exception(error)


class Senders:
    """One rank's. Every rank sees every tensor of the stream, so the ranks share the samplers out."""

    def __init__(self, source: WeightSource, config: Config, device: Device) -> None:
        connect: Callable[[Link], WeightSender] = partial(BuiltinSender, device)
        if config.generate.backend == "vllm":
            connect = partial(VllmSender, source.config, config, device.backend)
        timeout_s = PATIENCE * 60 * config.run.hang_timeout_minutes
        self._new_channel = partial(_Channel, timeout_s, connect, device)
        self._channels: dict[int, _Channel] = {}
        self._empty: set[int] = set()  # the samplers that have no weights yet, whichever rank serves them

    def open(self, samplers: Collection[int]) -> dict[int, Address]:
        """New links to those of these samplers that this rank serves."""
        own = [number for number in samplers if number % dist.get_world_size() == dist.get_rank()]
        self.close(own)
        self._empty.update(samplers)
        self._channels |= {number: self._new_channel() for number in own}
        return {number: self._channels[number].address for number in own}

    def send(self, samplers: Collection[int], weights: Stream, adapters: Stream | None) -> dict[int, str]:
        """Runs the streams to their end, whatever becomes of the samplers. Returns the causes of failures.

        With adapters, only a new sampler gets the weights.
        """
        failures: dict[int, str] = {}

        def send_to(numbers: Collection[int], bucket: Sequence[tuple[str, Tensor]]) -> None:
            channels = {number: self._channels[number] for number in numbers if number in self._channels}
            for channel in channels.values():
                channel.begin(bucket)
            for number, channel in channels.items():
                if cause := channel.finish():
                    failures[number] = cause
                    self.close([number])

        empty = self._empty.intersection(samplers)
        self._empty -= empty
        for stream, numbers in (
            [(weights, empty), (adapters, samplers)] if adapters else [(weights, samplers)]
        ):
            sized = ((each, each[1].nbytes) for each in (stream() if numbers else ()))
            for bucket in in_buckets(sized, SENT_BUCKET_BYTES):
                send_to(numbers, bucket)
        send_to(samplers, [])
        return failures

    def close(self, samplers: Iterable[int] | None = None) -> None:
        for number in self._channels.keys() & (self._channels if samplers is None else samplers):
            self._channels.pop(number).close()
