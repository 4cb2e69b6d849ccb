"""Operators on shapes alone, which lets one rank of a full-size model fit a laptop.

Floating tensors have no values. Integers and booleans keep theirs, since sizes and routes follow from them.
Wherever a floating value would decide something, the top scores are spread evenly and a scalar is 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulator.nested import map_tensors, tensors_in
from simulator.tensors import CPU, META, adopt, allocate, memory_of, on_device, outline, twin


class _New(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    size: int


class _Given(NamedTuple):
    """A result that is one of the arguments."""

    place: int


_KEEP_VALUES = ("_to_copy", "sort", "searchsorted")  # the experts' numbers are sorted as floats
# Meta kernels are slow, and every layer makes the same calls.
_KNOWN: dict[Any, Any] = {}


def lacks_values(
    name: str, given: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], stays: bool
) -> bool:
    if any(on_device(tensor) and memory_of(tensor).values is None for tensor in given):
        return True
    if not stays or (name in _KEEP_VALUES and all(map(on_device, given))):
        return False
    dtype = kwargs.get("dtype")
    if dtype is None and args and isinstance(args[0], Tensor):
        dtype = args[0].dtype
    if dtype is None:
        return name != "arange" and not given
    return bool(dtype.is_floating_point)


def run(
    name: str,
    on_shapes: Callable[..., Any],
    given: list[Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    stays: bool,
) -> Any:
    if name in _DECIDED:
        return _DECIDED[name](*args, **kwargs)
    if not stays:
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype"), device=kwargs["device"])
    key = (on_shapes, _frozen((args, kwargs)))
    if key not in _KNOWN:
        _KNOWN[key] = _learn(on_shapes, args, kwargs | ({"device": META} if "device" in kwargs else {}))
    return _rebuilt(_KNOWN[key], given)


def _learn(on_shapes: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_tensors(outline, (args, kwargs))
    places = {id(tensor): place for place, tensor in enumerate(tensors_in((args, kwargs)))}

    def described(result: Tensor) -> _New | _Given:
        if id(result) in places:
            return _Given(places[id(result)])
        size = result.untyped_storage().nbytes()
        return _New(result.dtype, result.shape, result.stride(), int(result.storage_offset()), size)

    return map_tensors(described, on_shapes(*args, **kwargs))


def _rebuilt(known: Any, given: list[Tensor]) -> Any:
    if isinstance(known, _New):
        return allocate(*known, values=None)
    if isinstance(known, _Given):
        return given[known.place]
    return type(known)(_rebuilt(item, given) for item in known) if isinstance(known, list | tuple) else known


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride()
    if isinstance(value, dict):
        return _frozen(tuple(value.items()))
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else (type(value), value)


def _even_top(scores: Tensor, count: int, *unused: Any) -> tuple[Tensor, Tensor]:
    shape = (*scores.shape[:-1], count)
    chosen = torch.arange(torch.Size(shape).numel(), device=CPU).view(shape) % scores.shape[-1]
    return adopt(torch.empty(shape, dtype=scores.dtype, device=META)), adopt(chosen)


def _selected(values: Tensor, mask: Tensor) -> Tensor:
    return adopt(torch.empty(int(twin(mask).sum()), dtype=values.dtype, device=META))


_DECIDED: dict[str, Callable[..., Any]] = {
    "topk": _even_top,
    "masked_select": _selected,
    "_local_scalar_dense": lambda tensor: torch.ones((), dtype=tensor.dtype).item(),
    "copy_": lambda target, *unused: target,
    "_fused_adamw_": lambda *args, **kwargs: None,
}
