"""torch-npu's operators under the schemas that its 2.13.0 library registers, with CPU bodies."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch

from simulator.vendors.flash import CALLS
from simulator.vendors.maths import NAN, attend, attend_backward

_SEQUENCES = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, "
    'bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None'
)
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_BAND = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
SCHEMAS = {
    "npu_fusion_attention": (
        f"(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, {_MASKS}, float scale=1., "
        f"{_BAND}, {_SEQUENCES}, Tensor? dropout_mask=None, int seed=0, int offset=0) "
        "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
    ),
    "npu_fusion_attention_grad": (
        f"(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, {_MASKS}, "
        "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
        f"Tensor? attention_in=None, float scale_value=1., {_BAND}, int seed=0, int offset=0, int numels=0, "
        f"{_SEQUENCES}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    "npu_rms_norm": "(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_swiglu": "(Tensor input, int dim=-1) -> Tensor",
    "npu_rotary_mul": (
        "(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor"
    ),
    "npu_grouped_matmul": (
        "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, Tensor[]? offset=None, "
        "Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, "
        "Tensor? group_list=None, Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None, "
        "Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None, "
        "int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, int? output_dtype=None, "
        "int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) "
        "-> Tensor[]"
    ),
}
_WITH_AUTOGRAD = ("npu_rms_norm", "npu_swiglu", "npu_rotary_mul")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def install(library, kernel=None):
    """`library` is a FRAGMENT library of npu. Without the simulated device's `kernel`, they serve the CPU."""
    for name, signature in SCHEMAS.items():
        library.define(name + signature)
        schema = getattr(torch.ops.npu, name).default._schema
        body = _with_defaults(name, schema)
        if not kernel:
            library.impl(name, body, "CompositeImplicitAutograd" if name in _WITH_AUTOGRAD else "CPU")
        elif name in _WITH_AUTOGRAD:
            kernels = kernel(name, body), kernel(f"{name}_backward", partial(_gradients, body))
            library.impl(name, partial(_differentiable, *kernels), "CompositeImplicitAutograd")
        else:
            library.impl(name, kernel(name, body, _with_defaults(f"{name}_shapes", schema)), "PrivateUse1")


def _differentiable(forward, backward, *args, **kwargs):
    return _OneKernelEachWay.apply(forward, backward, kwargs, *args)


class _OneKernelEachWay(torch.autograd.Function):
    """As in torch-npu, the inputs are all that is kept."""

    @staticmethod
    def forward(ctx, forward, backward, kwargs, *args):
        ctx.save_for_backward(*filter(torch.is_tensor, args))
        ctx.kernel, ctx.kwargs, ctx.others = backward, kwargs, [a for a in args if not torch.is_tensor(a)]
        return forward(*args, **kwargs)

    @staticmethod
    def backward(ctx, grad, *unused):
        grads = ctx.kernel(grad, ctx.saved_tensors, *ctx.others, **ctx.kwargs)
        return None, None, None, *grads, *[None] * len(ctx.others)


def _gradients(body, grad, tensors, *others, **kwargs):
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        result = body(*leaves, *others, **kwargs)
        grads = torch.autograd.grad(result[0] if isinstance(result, tuple) else result, leaves, grad)
    return tuple(part.clone() for part in grads)


def _with_defaults(name, schema):
    def body(*args, **kwargs):
        CALLS[name] += 1
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        values = {argument.name: argument.default_value for argument in schema.arguments} | given
        return globals()[f"_{name}"](SimpleNamespace(**values))

    return body


def _layout(a, scale):
    assert a.input_layout == "TND" and a.query.ndim == 3 and a.keep_prob == 1
    assert a.query.dtype == a.key.dtype == a.value.dtype and a.query.dtype in _DTYPES
    assert a.key.shape == a.value.shape and a.query.shape[2] == a.key.shape[2] <= 768
    assert a.head_num == a.query.shape[1] <= 256 and max(len(a.query), len(a.key)) <= 1_000_000
    assert len(a.actual_seq_qlen) <= 1024 and a.actual_seq_kvlen[0] > 0, "cumulative ends, no leading 0"
    assert a.softmax_layout in ("", "TND")
    alignment = None
    if a.atten_mask is not None:  # without one, sparse_mode is ignored
        assert a.atten_mask.dtype == torch.bool and torch.equal(a.atten_mask, _CAUSAL_MASK)
        alignment = {2: "top-left", 3: "bottom-right", 4: "bottom-right"}[a.sparse_mode]
    before = a.pre_tockens if a.sparse_mode == 4 else None  # the other modes ignore the band
    assert before is None or (before >= 0 and a.next_tockens == 0), "only causal bands are modelled"
    return [0, *a.actual_seq_qlen], [0, *a.actual_seq_kvlen], alignment, scale, before


def _memory_order(a):
    """Where the statistics of [row, head] lie. By default each sequence is a [head, row] block."""
    order = torch.arange(len(a.query) * a.head_num).view(-1, a.head_num)
    if a.softmax_layout != "TND":
        for start, end in pairwise([0, *a.actual_seq_qlen]):
            order[start:end] = order[start:end].reshape(a.head_num, -1).T.clone()
    return order


def _npu_fusion_attention(a):
    output, lse = attend(a.query, a.key, a.value, *_layout(a, a.scale))
    stored = torch.empty(lse.numel()).index_put_((_memory_order(a),), lse).view(*lse.shape, 1)
    total = 1.5 + torch.arange(lse.numel()).view(stored.shape) % 3  # any max and sum with this lse will do
    return output, (stored - total.log()).repeat(1, 1, 8), total.repeat(1, 1, 8), torch.empty(0), 0, 0, 0


def _npu_fusion_attention_grad(a):
    assert a.dy.dtype == a.attention_in.dtype == a.query.dtype and a.dy.shape == a.attention_in.shape
    for statistic in (a.softmax_max, a.softmax_sum):
        assert statistic.dtype == torch.float32 and statistic.shape == (*a.query.shape[:2], 8)
        assert statistic.is_contiguous() and (statistic == statistic[..., :1]).all(), "any lane may be read"
    lse = (a.softmax_max + a.softmax_sum.log())[..., 0].flatten()[_memory_order(a)]
    grads = attend_backward(a.dy, a.query, a.key, a.value, a.attention_in, lse, *_layout(a, a.scale_value))
    return *grads, torch.empty(0), torch.empty(0)


def _npu_rms_norm(a):
    assert a.input.dtype == a.gamma.dtype and a.input.dtype in _DTYPES and 2 <= a.input.ndim <= 8
    rstd = (a.input.float().square().mean(-1, keepdim=True) + a.epsilon).rsqrt()
    return (a.input * rstd * a.gamma).to(a.input.dtype), rstd


def _npu_swiglu(a):
    assert a.input.numel() and a.input.is_contiguous() and a.input.dtype in _DTYPES
    first, second = a.input.chunk(2, a.dim)
    return first * first.sigmoid() * second


def _npu_rotary_mul(a):
    rows, _, _, size = a.input.shape
    assert a.rotary_mode == "half" and a.rotate is None and size % 2 == 0 and size < 896
    assert a.r1.shape == a.r2.shape == (rows, 1, 1, size) and a.r1.dtype == a.r2.dtype == a.input.dtype
    assert a.r1.is_meta or max(a.r1.abs().max(), a.r2.abs().max()) <= 1, "the documented range"
    first, second = a.input.chunk(2, -1)
    return a.r1 * a.input + a.r2 * torch.cat([-second, first], -1)


def _npu_grouped_matmul(a):
    (left,), (right,) = a.x, a.weight
    assert left.dtype == right.dtype and left.dtype in _DTYPES and left.ndim == 2 and left.numel()
    assert a.split_item in (2, 3) and a.group_list.dtype == torch.int64 and 1 < len(a.group_list) <= 1024
    counts = (a.group_list if a.group_list_type else a.group_list.diff(prepend=torch.tensor([0]))).tolist()
    assert min(counts) >= 0
    if a.group_type == 0:
        assert left.is_contiguous() and (right.is_contiguous() or right.mT.is_contiguous())
        return [torch.cat([rows @ weight for rows, weight in zip(left.split(counts), right, strict=True)])]
    assert a.group_type == 2 and left.T.is_contiguous() and right.is_contiguous()
    pairs = zip(left.split(counts, dim=1), right.split(counts), strict=True)
    return [torch.stack([x @ y + (0 if len(y) else NAN) for x, y in pairs])]  # no rows, no write


def _npu_fusion_attention_shapes(a):
    assert len(a.actual_seq_qlen) <= 1024 and max(len(a.query), len(a.key)) <= 1_000_000
    peak, total = (a.query.new_empty(*a.query.shape[:2], 8, dtype=torch.float32) for _ in range(2))
    return a.query.new_empty(a.query.shape), peak, total, a.query.new_empty(0), 0, 0, 0


def _npu_fusion_attention_grad_shapes(a):
    return *(x.new_empty(x.shape) for x in (a.query, a.key, a.value)), *(a.dy.new_empty(0) for _ in range(2))


def _npu_grouped_matmul_shapes(a):
    (left,), (right,) = a.x, a.weight
    assert 1 < len(a.group_list) <= 1024
    return [left.new_empty(*[len(a.group_list)] * (a.group_type == 2), len(left), right.shape[-1])]
