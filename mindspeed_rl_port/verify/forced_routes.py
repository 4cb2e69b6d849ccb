"""Routes that no router would choose, and transformers' models made to follow them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.packing.routes import ROUTES, as_routes
from mindspeed_rl_port.packing.sample import Ints, Sample

_KINDS_OF_TOKEN = 97


def with_random_routes(samples: Sequence[Sample], shape: Shape) -> list[Sample]:
    """A token's follow from its id, so that prefixes are still shared. Every third sample's part midway."""
    size = (_KINDS_OF_TOKEN, shape.layers - shape.dense_layers, shape.experts)
    table = as_routes(np.random.default_rng(0).random(size).argsort()[..., : shape.top_k], shape.experts)
    routed = []
    for number, sample in enumerate(samples):
        kinds = np.concatenate([sample.prompt, sample.response])[:-1]
        kinds[len(sample.prompt) // 2 :] += number % 3 == 2
        routed.append(replace(sample, inputs={ROUTES: table[kinds % _KINDS_OF_TOKEN]}))
    return routed


class ForcedRoutes(TorchFunctionMode):
    """For one pass. Every router chooses by a `torch.topk` over all experts, which gets these answers.

    The gate weights are then whatever transformers makes of its own scores at those experts.
    """

    def __init__(self, routes: Ints, experts: int) -> None:
        super().__init__()
        self._size = (len(routes), experts)
        self._layers = list(torch.tensor(routes, dtype=torch.long).unbind(1))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.topk or args[0].shape != self._size:
            return function(*args, **kwargs or {})
        chosen = self._layers.pop(0)
        return args[0].gather(1, chosen), chosen

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        assert exception[0] or not self._layers, "a router of this family chooses in another way"
