"""The start-up check of fused operations against plain maths. It is also where they are compiled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mindspeed_rl_port.devices.compiled import constant
from mindspeed_rl_port.devices.copies import order_of, plain_chosen_softmax
from mindspeed_rl_port.devices.delta_kernel import DeltaKernel
from mindspeed_rl_port.devices.delta_rule import Segments
from mindspeed_rl_port.devices.fused import FusedKernels, Softmax, plain_swiglu, plain_weighted_swiglu
from mindspeed_rl_port.devices.grouped import GroupedLinear
from mindspeed_rl_port.devices.kernel import Merge, plain_merge
from mindspeed_rl_port.devices.kernel_check import compare, draw, first_line
from mindspeed_rl_port.devices.matmul import operand
from mindspeed_rl_port.families.delta import DeltaSizes
from mindspeed_rl_port.memory import working_sizes

_ROWS, _COUNTS = 7, [5, 0, 11]
_SEGMENTS = (4, 130, 64, 63)  # of a delta net: shorter than a chunk, and around its end


class Widths(NamedTuple):
    """Those of a rank's tensors. A compiled kernel serves one width, so it is checked at the model's."""

    mlps: Sequence[int] = (32,)
    heads: Sequence[int] = (3,)
    rotary: int = 64
    attention: tuple[int, int] = (3, 64)  # the heads of a kernel call, and their size
    experts: Sequence[int] = (32,)  # if they are grouped
    hidden: int = 64
    top_k: int = 2  # 0 without experts
    routed: int = 8  # the experts that a router chooses from
    deltas: Sequence[DeltaSizes] = (DeltaSizes(2, 4, 128, 128, 4),)  # after CP's exchange of heads


class _Case(NamedTuple):
    """Both functions take drawn tensors of these shapes. Their output is compared, and any gradients."""

    ours: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    shapes: Sequence[tuple[int, ...]]


Cases = Iterator[_Case]


def _norm(build: Callable[..., nn.Module], widths: Widths) -> Cases:
    def ours(rows: Tensor) -> Tensor:
        return build(64, eps=0.1, dtype=rows.dtype).to(rows.device)(rows)

    yield _Case(ours, nn.RMSNorm(64, 0.1, dtype=torch.float64), [(_ROWS, 1, 64)])


def _swiglu(swiglu: Callable[..., Tensor], widths: Widths) -> Cases:
    return (_Case(swiglu, plain_swiglu, [(_ROWS, 1, 2 * width)]) for width in widths.mlps)


def _rotate(rotate: Callable[..., Tensor], widths: Widths) -> Cases:
    half = widths.rotary // 2
    angles = draw([(_ROWS, 1, 1, half)], torch.float32)[0].repeat(1, 1, 1, 2)
    for heads in widths.heads:
        yield _Case(
            lambda x: rotate(x, angles.cos().to(x), angles.sin().to(x)),
            lambda x: x * angles.cos() + torch.cat([-x[..., half:], x[..., :half]], dim=-1) * angles.sin(),
            [(_ROWS, 1, heads, widths.rotary)],
        )


def _grouped_gemm(gemm: Any, widths: Widths) -> Cases:
    yield _Case(
        partial(GroupedLinear.apply, gemm, _COUNTS, False),
        lambda x, *weights: torch.cat(list(map(nn.functional.linear, x.split(_COUNTS), weights))),
        [(sum(_COUNTS), 64), *[(32, 64)] * len(_COUNTS)],
    )


def _weighted_swiglu(swiglu: Callable[..., Tensor], widths: Widths) -> Cases:
    for width in widths.experts:
        yield _Case(
            lambda x, weights: swiglu(x, weights.float()),
            plain_weighted_swiglu,
            [(_ROWS, 2 * width), (_ROWS,)],
        )


def _sum_rows(sum_rows: Callable[..., Tensor], widths: Widths) -> Cases:
    if widths.top_k:
        places = torch.arange(_ROWS * widths.top_k).flip(0).view(-1, _ROWS).T.contiguous().int()
        yield _Case(
            lambda rows: sum_rows(rows, places.to(rows.device)),
            lambda rows: rows.detach()[places].sum(1),
            [(places.numel(), widths.hidden)],
        )


def _chosen_softmax(softmax: Callable[..., Tensor], widths: Widths) -> Cases:
    def run(softmax: Callable[..., Tensor], scores: Tensor) -> Tensor:
        chosen = draw([scores.shape], torch.float32, seed=2)[0].topk(widths.top_k).indices
        return softmax(scores.float(), order_of(chosen.to(scores.device), widths.routed))

    if widths.top_k:
        yield _Case(partial(run, softmax), partial(run, plain_chosen_softmax), [(_ROWS, widths.routed)])


def _fp32_product(product: Callable[..., Tensor], widths: Widths) -> Cases:
    yield _Case(
        torch.no_grad()(product), lambda rows, weight: (rows @ weight.T).detach(), [(_ROWS, 64), (8, 64)]
    )


def _add_product(add_product: Callable[..., Any], widths: Widths) -> Cases:
    @torch.no_grad()
    def ours(rows: Tensor, grad: Tensor, start: Tensor) -> Tensor:
        total = start.to(torch.float32, copy=True)
        add_product(rows, grad, total)
        add_product(rows[:0], grad[:0], total)  # as for an expert with no tokens
        return total

    shapes = [(_ROWS, 64), (_ROWS, 32), (32, 64)]
    yield _Case(ours, lambda rows, grad, start: (start + grad.T @ rows).detach(), shapes)


def _merge(merge: Merge, widths: Widths) -> Cases:
    @torch.no_grad()
    def merged(merge: Merge, part: int, outputs: Tensor, lses: Tensor) -> Tensor:
        lse, block_lse = lses.to(torch.float32, copy=True).mT
        lse[0] = -torch.inf  # a row that has seen no key yet
        output, lse = merge(outputs.clone()[part], lse, outputs[1 - part].clone(), block_lse)
        return output * lse.unsqueeze(-1)

    heads, dim = widths.attention
    shapes = [(2, _ROWS, heads, dim), (2, heads, _ROWS)]
    for part in (0, 1):  # it works in place, and torch compiles apart for rows that start their tensor
        yield _Case(partial(merged, merge, part), partial(merged, plain_merge, part), shapes)


def _adam(unused: bool, widths: Widths) -> Cases:
    def change(fused: bool, start: Tensor, grads: Tensor) -> Tensor:
        weight = start.detach().to(torch.float32, copy=True)
        adam = torch.optim.AdamW([weight], 0.5, (0.6, 0.8), 0.1, 0.2, fused=fused, foreach=False)
        for grad in grads.detach().float():
            weight.grad = grad
            adam.step()
        return weight - start.detach()

    yield _Case(partial(change, True), partial(change, False), [(64,), (3, 64)])


class _Head(torch.autograd.Function):
    """A log-prob and an entropy for each row, at temperature 1/4, whose labels are the diagonal."""

    @staticmethod
    def forward(ctx: Any, softmax: Softmax, logits: Tensor) -> Tensor:
        places = torch.arange(len(logits), device=logits.device).unsqueeze(1)
        inputs = operand(logits), places, constant(4.0, logits.device)
        peak, mass, moment, label = softmax.fold(
            *inputs, *(places * 0.0 + start for start in (-1e30, 0, 0, 0))
        )
        ctx.saved = softmax, inputs, peak, mass, moment / mass
        return torch.cat([label - peak - mass.log(), mass.log() - moment / mass], dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        softmax, inputs, peak, mass, mean = ctx.saved
        d_label, d_entropy = (4 * grad).chunk(2, dim=1)
        slope = (mean * d_entropy - d_label) / mass
        return None, softmax.gradient(*inputs, peak, slope, d_entropy / mass, d_label)


def _softmax(softmax: Softmax, widths: Widths) -> Cases:
    def plain(logits: Tensor) -> Tensor:
        log_probs = (4 * logits).log_softmax(1)
        return torch.stack([log_probs.diagonal(), -(log_probs.exp() * log_probs).sum(1)], dim=1)

    yield _Case(partial(_Head.apply, softmax), plain, [(_ROWS, working_sizes.FUSED_CHUNK_COLUMNS)])


def _delta_convolution(convolution: Callable[..., Tensor], widths: Widths) -> Cases:
    for sizes in widths.deltas:
        shapes = [(sum(_SEGMENTS), sizes.conv_channels), (sizes.conv_channels, sizes.conv_width)]
        yield _Case(convolution, DeltaKernel().convolution, shapes)


def _delta_rule(rule: Callable[..., Any], widths: Widths) -> Cases:
    def run(rule: Callable[..., Any], *inputs: Tensor) -> Tensor:
        """The outputs and the final states, which are brought to a like size."""
        query, key, value, step, strength, *initial = inputs
        slow_decay = -0.02 * step.float().sigmoid()  # or a state would be forgotten before it could differ
        segments = Segments(_SEGMENTS, value.shape[1], value.device)
        state = initial[0].float() if initial else None
        output, final = rule(query, key, value, slow_decay, strength.sigmoid(), state, segments)
        return torch.cat([output.flatten().float() * key.shape[2] ** 0.5, final.flatten()])

    for key_heads, heads, key_dim, value_dim, *_ in widths.deltas:
        rows, states = sum(_SEGMENTS), (len(_SEGMENTS), heads, key_dim, value_dim)
        shapes = [*[(rows, key_heads, key_dim)] * 2, (rows, heads, value_dim), *[(rows, heads)] * 2]
        for initial in ([], [states]):  # roots and children run different programs
            yield _Case(partial(run, rule), partial(run, DeltaKernel().rule), [*shapes, *initial])


def _delta_norm(norm: Callable[..., Tensor], widths: Widths) -> Cases:
    def run(norm: Callable[..., Tensor], rows: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return norm(rows, gate, weight.float(), 0.1)

    for sizes in widths.deltas:
        shapes = [*[(_ROWS, sizes.value_heads, sizes.value_dim)] * 2, (sizes.value_dim,)]
        yield _Case(partial(run, norm), partial(run, DeltaKernel().gated_norm), shapes)


# By the field of FusedKernels: its name, the key that switches a vendor's form of it off, and its cases.
_OPERATIONS: dict[str, tuple[str, str, Callable[[Any, Widths], Cases]]] = {
    "norm": ("RMSNorm", "use_fused_rmsnorm=false", _norm),
    "swiglu": ("SwiGLU", "use_fused_swiglu=false", _swiglu),
    "rotate": ("RoPE", "use_fused_rotary_pos_emb=false", _rotate),
    "grouped_gemm": ("grouped GEMM", "moe_grouped_gemm=false", _grouped_gemm),
    "softmax": ("log-prob head", "", _softmax),
    "merge": ("attention's merge", "", _merge),
    "weighted_swiglu": ("the experts' SwiGLU", "", _weighted_swiglu),
    "sum_rows": ("the experts' sum", "", _sum_rows),
    "fp32_product": ("the router's product", "", _fp32_product),
    "chosen_softmax": ("the router's weights", "", _chosen_softmax),
    "add_product": ("gradient accumulation", "", _add_product),
    "adam": ("Adam", "", _adam),
    "delta_convolution": ("the delta net's convolution", "", _delta_convolution),
    "delta_rule": ("the delta rule", "", _delta_rule),
    "delta_norm": ("the delta net's norm", "", _delta_norm),
}


def _check(field: str, form: Any, device: torch.device, dtype: torch.dtype, widths: Widths, fix: str) -> None:
    name, _, cases = _OPERATIONS[field]
    for ours, plain, shapes in cases(form, widths):
        results = []
        for function, place, kind in ((ours, device, dtype), (plain, torch.device("cpu"), torch.float64)):
            leaves = [tensor.to(place, kind).requires_grad_() for tensor in draw(shapes, dtype)]
            output = function(*leaves)
            (grad,) = draw([output.shape], dtype, seed=1)
            grads = torch.autograd.grad(output, leaves, grad.to(output)) if output.requires_grad else ()
            results.append((output, *grads))
        compare(name, zip(["output", *["gradient"] * len(grads)], *results, strict=True), dtype, fix)


def _fields_of(fused: FusedKernels) -> list[str]:
    return [field for field in _OPERATIONS if getattr(fused, field)]


def names_of(fused: FusedKernels) -> list[str]:
    return [_OPERATIONS[field][0] for field in _fields_of(fused)]


def check_fused(fused: FusedKernels, device: torch.device, dtype: torch.dtype) -> None:
    """For a vendor's kernels. A wrong one is an error, since its library serves much else."""
    for field in _fields_of(fused):
        key = "transformer_impl=local" if field == "norm" and device.type != "npu" else _OPERATIONS[field][1]
        _check(field, getattr(fused, field), device, dtype, Widths(), key and f", or set {key}")


def with_optional(
    fused: FusedKernels, optional: FusedKernels, device: torch.device, dtype: torch.dtype, widths: Widths
) -> tuple[FusedKernels, list[str]]:
    """Adds each of the optional forms that loads and agrees. Also returns notices about the others."""
    failures: dict[str, list[str]] = {}
    passed = set()
    for field in _fields_of(optional):
        try:
            _check(field, getattr(optional, field), device, dtype, widths, "")
            passed.add(field)
        except Exception as error:  # a compiler, its toolchain and the driver raise many unrelated types
            failures.setdefault(first_line(error), []).append(_OPERATIONS[field][0])
    fused = replace(fused, **{field: getattr(optional, field) for field in _on_all_ranks(passed, device)})
    return fused, [
        f"Using the plain form of {', '.join(names)}, which is slower and may need more memory than "
        f"msrl plan says, because the fused one failed its check. {cause}. See docs/devices.md#kernels."
        for cause, names in failures.items()
    ]


def _on_all_ranks(fields: set[str], device: torch.device) -> list[str]:
    """Grouped experts lay out their gradients and order their collectives in their own way."""
    votes = torch.tensor([field in fields for field in _OPERATIONS], dtype=torch.int32).to(device)
    if dist.is_initialized():
        dist.all_reduce(votes, dist.ReduceOp.MIN)
    return [field for field, vote in zip(_OPERATIONS, votes.tolist(), strict=True) if vote]
