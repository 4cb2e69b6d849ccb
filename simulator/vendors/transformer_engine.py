"""The parts of Transformer Engine 2.21 that we use. Megatron's real wrappers are built on top of them."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
from megatron.core import tensor_parallel
from torch import nn

from simulator.vendors.flash import CALLS
from simulator.vendors.maths import NAN


class _Fp8State(nn.Module):
    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        assert state is None or not state.numel()


class RMSNorm(_Fp8State):
    def __init__(self, normalized_shape, eps=1e-5, *, device=None, dtype=None):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(normalized_shape, dtype=dtype)), eps

    def forward(self, rows):
        CALLS["TE norm"] += 1
        return nn.functional.rms_norm(rows, self.weight.shape, self.weight, self.eps)


class Linear(_Fp8State):
    def __init__(
        self,
        in_features,
        out_features,
        sequence_parallel=False,
        fuse_wgrad_accumulation=False,
        tp_group=None,
        tp_size=1,
        get_rng_state_tracker=None,
        rng_tracker_name=None,
        init_method=None,
        bias=True,
        return_bias=False,
        params_dtype=None,
        parallel_mode=None,
        device="cuda",
        name=None,
    ):
        super().__init__()
        assert not fuse_wgrad_accumulation and tp_group.size() == tp_size and not return_bias
        self.parallel_mode, self.tp_group, self.tp_size, self.use_bias = (
            parallel_mode,
            tp_group,
            tp_size,
            bias,
        )
        self.sequence_parallel = sequence_parallel and tp_size > 1
        self.out_features = out_features // (tp_size if parallel_mode == "column" else 1)
        self.in_features = in_features // (tp_size if parallel_mode == "row" else 1)
        self.weight = nn.Parameter(torch.full((self.out_features, self.in_features), NAN, dtype=params_dtype))
        self.bias = nn.Parameter(self.weight.new_zeros(self.out_features)) if bias else torch.Tensor()

    def forward(self, inp, is_first_microbatch=None):
        CALLS["TE linear"] += 1
        split, group = self.sequence_parallel, self.tp_group
        if self.parallel_mode == "column":
            enter = (
                "gather_from_sequence_parallel_region" if split else "copy_to_tensor_model_parallel_region"
            )
            output = getattr(tensor_parallel, enter)(inp, group=group) @ self.weight.T
        else:
            leave = "reduce_scatter_to_sequence_parallel" if split else "reduce_from_tensor_model_parallel"
            output = getattr(tensor_parallel, f"{leave}_region")(inp @ self.weight.T, group=group)
        return output + self.bias if self.use_bias else output


def general_grouped_gemm(
    A, B, out, quantization_params, out_dtype, layout="TN", m_splits=None, grad=False, single_output=False
):
    """Column-major, as cuBLAS is: in torch's terms each result is B times A."""
    CALLS["TE grouped GEMM"] += 1
    assert layout in ("TN", "NN", "NT") and quantization_params == [None] * len(A)
    assert all(x.is_contiguous() and x.dtype == out_dtype for x in (*A, *B, *out))
    for a, b, target in zip(A, B, out[0].split(m_splits) if single_output else out, strict=True):
        product = (b.T if layout[1] == "T" else b) @ (a.T if layout[0] == "T" else a)
        assert product.shape == target.shape
        target.copy_(product if len(b) else torch.full_like(product, NAN))


class _Unused(type):
    """Megatron names far more than we use. Those classes need only exist."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


class _Package(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return sys.modules.get(f"{self.__name__}.{name}") or _Unused(name, (), {})


def install():
    inner = ["fp8", "distributed", "attention", "attention.rope", "cpp_extensions", "router"]
    for suffix in ("", ".common", ".common.recipe", ".pytorch", *(f".pytorch.{name}" for name in inner)):
        name = f"transformer_engine{suffix}"
        module = sys.modules[name] = _Package(name)
        module.__path__, module.__spec__, module.__version__ = [], ModuleSpec(name, None), "2.21.0"
    pytorch = sys.modules["transformer_engine.pytorch"]
    pytorch.RMSNorm, pytorch.Linear = RMSNorm, Linear
    pytorch.cpp_extensions.general_grouped_gemm = general_grouped_gemm
    pytorch.fp8.FP8GlobalStateManager = SimpleNamespace(
        quantization_state=SimpleNamespace(autocast_depth=0), reset=lambda: None
    )
    importlib.reload(importlib.import_module("megatron.core.extensions.transformer_engine"))
