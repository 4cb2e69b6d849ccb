"""What a rollout back end does, and the choice of one."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from importlib.util import find_spec
from typing import NamedTuple, Protocol

from torch import Tensor

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.generation import GenerateConfig, VllmSettings
from mindspeed_rl_port.devices.vllm_platform import VLLM_PACKAGES, can_return_routes, check_vllm_settings
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.packing.sample import Ints
from mindspeed_rl_port.rollout.turns import Request

# In one step. Fewer would make the ranks wait for each other more, and more would delay a stop.
DECODING_STEPS = 16


class Assignment(NamedTuple):
    """A request as a rank gets it."""

    ticket: int
    request: Request
    sampled: Ints  # the response so far

    def most_tokens(self, settings: GenerateConfig, max_length: int | None) -> int:
        """Of the whole response, where `max_length` bounds it and its context together."""
        most, context = settings.sampling_config.max_tokens, len(self.request.context)
        if max_length and context >= max_length:
            raise UserError(
                f"A context of {context} tokens leaves no room for a response within {max_length} tokens. "
                "Raise rl_config.max_prompt_length, and generate_config.max_model_len if it is set."
            )
        return min(most, self.request.max_tokens or most, max_length - context if max_length else most)


class Progress:
    """The tokens that a rank has added to a response."""

    def __init__(self) -> None:
        self.ids, self.log_probs, self.finished = array("i"), array("f"), False
        self.stopped = False  # by a stop token or a stop string
        self.routes: Ints | None = None  # of the context and the whole response, once that has finished

    def extend(self, ids: Iterable[int], log_probs: Iterable[float], finished: bool) -> None:
        self.ids.extend(ids)
        self.log_probs.extend(log_probs)
        self.finished = finished

    def add(self, token: int, log_prob: float, stops: bool, is_last: bool) -> None:
        self.extend([token], [log_prob], stops or is_last)
        self.stopped = stops


class Backend(Protocol):
    """All ranks call each method together. A back end starts asleep."""

    has_base: bool  # with LoRA, from the first `load` on. It outlasts `sleep`

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take the policy's whole tensors, under their Hugging Face names. With LoRA, the base's."""

    def load_adapters(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Wake, and take all adapters, unscaled and under PEFT's names. They are applied unmerged."""

    def step(self, assignments: Sequence[Assignment], stop_ids: Sequence[int]) -> dict[int, Progress]:
        """Up to DECODING_STEPS tokens for each running request. Returns those that finished, by ticket.

        `assignments` are this rank's new requests, which may be none. Equal contexts come side by side.
        `stop_ids` are the model's own, and the config may name other stops.
        """

    def withdraw(self, tickets: Collection[int], episodes: Collection[int]) -> None:
        """Forget these requests, and what is cached for these episodes. Every rank is told of them all."""

    def abort(self) -> dict[int, Progress]:
        """End this round of sampling. Returns every unfinished request's progress, and forgets it."""

    def sleep(self) -> None:
        """After `abort`, give up the device's memory, weights included. A frozen base waits on the host."""

    def close(self) -> None: ...


def choose_backend(config: Config, device: str) -> tuple[Config, str]:
    """The config with `backend: auto` settled, and a line for the user that says how."""
    settings = config.generate
    missing = [name for name in VLLM_PACKAGES[device] if find_spec(name) is None]
    if settings.backend == "vllm" and missing:
        raise UserError(
            f"generate_config.backend=vllm, but {missing[0]} is not installed. "
            "Install it as docs/rollout.md says, or set generate_config.backend=builtin."
        )
    takes_vllm = settings.prefers_vllm(device) and not missing
    if takes_vllm:
        check_vllm_settings(device, settings)
        if config.rl.routing_replay and not can_return_routes(device):
            raise UserError(
                "rl_config.routing_replay=true, but on a CPU vLLM returns routes only with triton-cpu. "
                "Install that, or set generate_config.backend=builtin."
            )
        engines = config.sampling_devices // settings.ranks_per_engine
        line = (
            f"Rollout: vLLM, {engines} engine(s) of TP {settings.infer_tensor_parallel_size} "
            f"x EP {settings.infer_expert_parallel_size}."
        )
    else:
        line = "Rollout: the built-in sampler, one replica a rank"
        if config.separate_devices:
            line = f"Rollout: the built-in sampler, {config.separate_devices} replica(s) on separate devices"
        line += f", since {missing[0]} is not installed." if settings.prefers_vllm(device) else "."
        idle = [key for key, default in VllmSettings() if getattr(settings, key) != default]
        if idle and settings.prefers_vllm(config.run.device):  # else already said
            line += f" No effect on it: {', '.join(idle)}."
    return config.replace(generate={"backend": "vllm" if takes_vllm else "builtin"}), line
