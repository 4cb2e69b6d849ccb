"""One generated kernel from a pure function of tensors, for any number of rows."""

import functools
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

_USUAL_ROWS = 8192  # what the kernels are laid out for, however few rows the first call has
_OPTIONS = {
    "compile_threads": 1,  # or every rank starts a pool of processes, for one kernel at a time
    # These three choose the order of a sum by timing or by the rows, so runs would differ in their last bits.
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "split_reductions": False,
}


class Compiled:
    """The first dimension of each tensor is free. Other sizes and the dtypes select a graph.

    torch counts compilations for each code object, and past its limit falls back without a word. Here each
    graph has a code object to itself, and `fullgraph` would make that limit an error.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.graphs: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *tensors: Tensor) -> Any:
        """The results have no gradient."""
        if any(tensor.dim() and tensor.shape[0] < 2 for tensor in tensors):  # torch would compile these apart
            return self.function(*(tensor.detach() for tensor in tensors))
        key = tuple((tensor.dtype, tensor.shape[1:] if tensor.dim() else None) for tensor in tensors)
        tensors = tuple(map(_dense, tensors))
        if key in self.graphs:
            return self.graphs[key](*tensors)
        with warnings.catch_warnings(action="ignore"):  # of torch's own deprecations, as its compiler loads
            self.graphs[key] = generate(self.function)
            return self.graphs[key](*tensors)


def _dense(tensor: Tensor) -> Tensor:
    """A graph also goes by the stride of a dimension of size 1, which only a view puts right."""
    tensor = tensor.contiguous()
    return (tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor).detach()


def generate(function: Any) -> Callable[..., Any]:
    own = FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
    graph = torch.compile(own, fullgraph=True, dynamic=False, options=dict(_OPTIONS))

    def run(*tensors: Tensor) -> Any:
        for tensor in tensors:
            if tensor.dim():
                torch._dynamo.mark_dynamic(tensor, 0, hint_override=_USUAL_ROWS)
        # The engine switches compiling off, for the sake of Megatron's own functions.
        with torch.no_grad(), torch.compiler.set_stance("default"):
            return graph(*tensors)

    return run


@functools.cache
def constant(value: float, device: torch.device) -> Tensor:
    """A Python number would become part of the graph."""
    return torch.full((), value, dtype=torch.float32, device=device)
