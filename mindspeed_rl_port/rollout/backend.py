"""What a rollout back end does, and the choice of one."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Protocol

from torch import Tensor

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.generation import VllmSettings
from mindspeed_rl_port.devices.vllm_platform import VLLM_PACKAGES, check_vllm_settings
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.requests import Completion, Request


class Backend(Protocol):
    """All ranks call each method together. A back end starts asleep."""

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take the policy's whole tensors, under their Hugging Face names."""

    def generate(self, requests: Sequence[Request], stop_ids: Sequence[int]) -> list[Completion]:
        """This rank's requests, which may be none."""

    def sleep(self) -> None:
        """Give up the device's memory, weights included."""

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
    takes_vllm = settings.backend == "vllm" or (
        settings.backend == "auto" and device != "cpu" and not missing
    )
    if takes_vllm:
        check_vllm_settings(device, settings)
        engines = config.actor.layout.num_ranks // settings.ranks_per_engine
        line = (
            f"Rollout: vLLM, {engines} engine(s) of TP {settings.infer_tensor_parallel_size} "
            f"x EP {settings.infer_expert_parallel_size}."
        )
    else:
        line = "Rollout: the built-in sampler, one replica a rank"
        line += (
            f", since {missing[0]} is not installed."
            if settings.backend == "auto" and device != "cpu"
            else "."
        )
        idle = [
            key for key, field in VllmSettings.model_fields.items() if getattr(settings, key) != field.default
        ]
        if idle and settings.backend == "auto" and config.run.device != "cpu":  # else already said
            line += f" No effect on it: {', '.join(idle)}."
    settled = settings.model_copy(update={"backend": "vllm" if takes_vllm else "builtin"})
    return config.model_copy(update={"generate": settled}), line
