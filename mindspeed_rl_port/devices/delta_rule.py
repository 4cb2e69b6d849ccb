"""The gated delta rule in plain torch, in chunks, for every device. It computes in fp32.

For each token and head, with the state S [key dim, value dim] and unit-length q and k:

    S = exp(log_decay) * S;  S += k (strength * (v - S'k))';  output = S'q / sqrt(key dim)

Only the step from one chunk's state to the next is sequential, and it is one launch for all segments.
Shapes: query and key [rows, key heads, key dim]; value and output [rows, heads, value dim];
log_decay (fp32) and strength [rows, heads]; states (fp32) [segment, heads, key dim, value dim].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mindspeed_rl_port.devices.kernel import indices_on
from mindspeed_rl_port.families.delta import ACCELERATOR_SLAB, CHUNK, CPU_SLAB
from mindspeed_rl_port.packing.layout import ranges

UNIT_EPSILON = 1e-6  # under the root of a query's or key's length, as in transformers


def rows_or_zeros(rows: Tensor, indices: Tensor) -> Tensor:
    """The index len(rows) stands for a row of zeros."""
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])]).index_select(0, indices)


class _Slab(NamedTuple):
    """Chunks that are computed at once. Its states are the segments' first, then one after each chunk."""

    steps: list[int]  # how many segments have a chunk at each step. They are the first so many
    before: Tensor  # [chunk] the state that it starts from
    last: Tensor  # [segment] its last state in this slab


class _Chunks(NamedTuple):
    bands: list[list[_Slab]]  # a band's slabs take the same segments further and further
    sources: Tensor  # [chunk * CHUNK] a row, or the number of rows for padding
    places: Tensor  # [row] the inverse
    longest_first: Tensor  # [segment]
    ranks: Tensor  # [segment] the inverse


@dataclass(frozen=True, eq=False)
class Segments:
    """Runs of rows that follow each other and have a state each. Indices are copied once, for all layers."""

    lengths: tuple[int, ...]
    heads: int
    place: torch.device

    def __post_init__(self) -> None:
        assert min(self.lengths) > 0

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Where they start and end, on the device and on the host."""
        on_host = np.cumsum([0, *self.lengths])
        return indices_on(self.place, on_host), torch.from_numpy(on_host)

    @cached_property
    def chunks(self) -> _Chunks:
        lengths = np.array(self.lengths)
        most = max((CPU_SLAB if self.place.type == "cpu" else ACCELERATOR_SLAB) // self.heads, 1)
        order = np.argsort(-lengths, kind="stable")
        ends, counts = np.cumsum(lengths), -(-lengths // CHUNK)
        bands, sources = [], []
        for band in np.split(order, range(most, len(order), most)):
            step, member = np.nonzero(np.arange(counts[band[0]])[:, None] < counts[band])
            rows = ((ends - lengths)[band[member]] + step * CHUNK)[:, None] + np.arange(CHUNK)
            sources.append(np.where(rows < ends[band[member], None], rows, ends[-1]).ravel())
            bands.append([self._slab(steps) for steps in _within(np.bincount(step).tolist(), most)])
        flat = np.concatenate(sources)
        indices = flat, np.argsort(flat, kind="stable")[: ends[-1]], order, np.argsort(order)
        return _Chunks(bands, *(indices_on(self.place, each) for each in indices))

    def _slab(self, steps: list[int]) -> _Slab:
        starts, members = np.cumsum([0, steps[0], *steps]), np.arange(steps[0])
        last = starts[(members[:, None] < steps).sum(axis=1)] + members
        before = ranges(starts[:-2], np.array(steps))
        return _Slab(steps, indices_on(self.place, before), indices_on(self.place, last))


def _within(steps: list[int], most: int) -> Iterator[list[int]]:
    first, filled = 0, 0
    for number, count in enumerate(steps):
        if filled + count > most:
            yield steps[first:number]
            first, filled = number, 0
        filled += count
    yield steps[first:]


def chunked_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    initial: Tensor | None,
    segments: Segments,
) -> tuple[Tensor, Tensor]:
    """The output and the final states. Backward computes each slab again, so only the inputs are kept."""
    chunks = segments.chunks
    sizes = [sum(slab.steps) * CHUNK for band in chunks.bands for slab in band]
    # Padding has no decay and no strength, so it leaves the state as it is.
    inputs = (rows_or_zeros(x, chunks.sources).split(sizes) for x in (query, key, value, log_decay, strength))
    of_slabs = zip(*inputs, strict=True)
    if initial is None:
        zero = log_decay.new_zeros(())
        initial = zero.expand(len(segments.lengths), value.shape[1], key.shape[2], value.shape[2])
    else:
        initial = initial.index_select(0, chunks.longest_first)
    outputs, finals = [], []
    for band, states in zip(chunks.bands, initial.split([b[0].steps[0] for b in chunks.bands]), strict=True):
        ended = []
        for slab in band:
            ended.append(states[slab.steps[0] :])
            arguments = *next(of_slabs), states[: slab.steps[0]], slab
            output, states = checkpoint(_solve, *arguments, use_reentrant=False, preserve_rng_state=False)
            outputs.append(output)
        finals += [states, *reversed(ended)]
    return torch.cat(outputs).index_select(0, chunks.places), torch.cat(finals).index_select(0, chunks.ranks)


def _solve(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, first: Tensor, slab: _Slab
) -> tuple[Tensor, Tensor]:
    """Inside, tensors are [chunk, heads, token, ...], and in a square matrix a row sees the columns."""
    dtype, key_dim, repeats = value.dtype, key.shape[2], value.shape[1] // key.shape[1]
    query, key, value, log_decay, strength = (
        x.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous().float()
        for x in (query, key, value, log_decay, strength)
    )
    query, key = (x * (x.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt() for x in (query, key))
    query, key, scores, overlaps = (
        x.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2)
        for x in (query, key, query @ key.mT, key @ key.mT)
    )
    # Each stretch is summed on its own. Differences of one running sum lose a slow decay after a fast one.
    between = log_decay.unsqueeze(-1).expand_as(scores).tril(-1).cumsum(-2).exp().tril()
    since_start = log_decay.cumsum(-1).exp()

    # What a token writes depends on what the chunk's earlier tokens wrote: writes = fresh - erased @ state.
    mixing = _UnitLowerInverse.apply(overlaps * between * strength.unsqueeze(-1)) * strength.unsqueeze(-2)
    fresh, erased = mixing @ value, (mixing * since_start.unsqueeze(-2)) @ key
    at_end = (key * between[..., -1, :, None]).mT
    carried = torch.diag_embed(since_start[..., -1:].expand(-1, -1, key_dim)) - at_end @ erased
    states = _Scan.apply(torch.cat([first, at_end @ fresh]), carried, slab)

    before = states.index_select(0, slab.before)
    output = (query @ before) * since_start.unsqueeze(-1) + (scores * between) @ (fresh - erased @ before)
    output = (output * key_dim**-0.5).to(dtype).transpose(1, 2).flatten(0, 1)
    return output, states.index_select(0, slab.last)


class _UnitLowerInverse(torch.autograd.Function):
    """Inverts the identity plus a matrix's part below the diagonal, by products, which every device has.

    Diagonal blocks double in size. A power series would be as short, but cancels badly on repeated keys.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        places, lower = torch.arange(CHUNK, device=matrix.device), matrix.tril(-1).flatten(0, -3)

        def joining(size: int) -> Tensor:
            """The entries that link two neighbouring blocks of this size into one."""
            block = places // size
            return lower * ((block[:, None] == block + 1) & (block % 2 == 0))

        inverse = torch.eye(CHUNK, device=matrix.device) - joining(1)
        for doubling in range(1, CHUNK.bit_length() - 1):
            inverse = torch.baddbmm(inverse, inverse @ joining(2**doubling), inverse, alpha=-1)
        inverse = inverse.view_as(matrix)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        (inverse,) = ctx.saved_tensors
        return -(inverse.mT @ grad @ inverse.mT).tril(-1)


class _Scan(torch.autograd.Function):
    """Adds `carried` times the state before each chunk to the state after it, step by step."""

    @staticmethod
    def forward(ctx: Any, written: Tensor, carried: Tensor, slab: _Slab) -> Tensor:
        states = written.clone()
        for before, matrix, after in _steps(states, carried, slab):
            after.baddbmm_(matrix, before)
        ctx.save_for_backward(states, carried)
        ctx.slab = slab
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        (states, carried), slab = ctx.saved_tensors, ctx.slab
        grad = grad.clone(memory_format=torch.contiguous_format)
        for before, matrix, after in reversed(_steps(grad, carried.mT, slab)):
            before.baddbmm_(matrix, after)
        return grad, grad[slab.steps[0] :] @ states.index_select(0, slab.before).mT, None


def _steps(states: Tensor, carried: Tensor, slab: _Slab) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Views [segment * heads, ...] of the states before each step, its matrices, and the states after it."""
    sizes = [count * states.shape[1] for count in slab.steps]
    by_step, matrices = states.flatten(0, 1).split([sizes[0], *sizes]), carried.flatten(0, 1).split(sizes)
    return [(by_step[n][:size], matrices[n], by_step[n + 1]) for n, size in enumerate(sizes)]
