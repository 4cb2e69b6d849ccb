"""The order of the copies that tokens send to their experts, and the plain forms of the work on them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class Order(NamedTuple):
    """A token has one copy for each of its choices. The copies are sorted by expert, and then by token."""

    chosen: Tensor  # [token, choice] its expert
    places: Tensor  # [token, choice] its copy
    picks: Tensor  # [copy] its place in the flattened `chosen`
    sources: Tensor  # [copy] its token
    starts: Tensor  # [expert + 1] its first copy


def order_of(chosen: Tensor, experts: int) -> Order:
    keys, picks = chosen.flatten().float().sort(stable=True)  # Ascend sorts integers on its slow cores
    numbers = _numbers(1 << len(picks).bit_length(), torch.int32, chosen.device)[: len(picks)]
    places = torch.empty_like(numbers).scatter_(0, picks, numbers).view(chosen.shape)
    starts = torch.searchsorted(keys, _numbers(experts + 1, keys.dtype, chosen.device))
    return Order(chosen, places, picks, picks // chosen.shape[1], starts)


@functools.cache
def _numbers(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(count, device=device).to(dtype)


def plain_chosen_softmax(scores: Tensor, order: Order) -> Tensor:
    """Of scores [token, expert], over each token's chosen experts. It gives one value for each copy."""
    return scores.gather(1, order.chosen).softmax(1).flatten().index_select(0, order.picks)


def plain_sum_rows(copies: Tensor, places: Tensor) -> Tensor:
    """torch sums a dimension in fp32, and rounds once."""
    return copies.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)
