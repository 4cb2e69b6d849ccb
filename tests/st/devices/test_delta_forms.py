"""The delta kernel on the simulated devices: plain, and with stand-ins for flash-linear-attention."""

import sys

import pytest
import torch

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.delta_fla import tuning_notices, with_linear_attention
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.devices.fused_check import Widths, with_optional
from mindspeed_rl_port.families.delta import DeltaSizes
from simulator.vendors import linear_attention
from simulator.vendors.linear_attention import chunk_gated_delta_rule as right
from tests.support.device_cases import OVERLAP
from tests.support.simulated import KINDS, Counted, match_transformers, simulated_config, waits_in_an_update

FAMILY = "qwen3_5_text"
CALLS = {"fla convolution", "fla rule", "fla norm"}


class WithTheLibrary(Counted):
    def __init__(self, *args):
        sys.modules.update(linear_attention.modules())
        super().__init__(*args)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("worker", [Counted, WithTheLibrary])
def test_bf16_matches_transformers(kind, worker):
    layout = {"cp": 2, "ddp_bucket_size": 500, "fused_kernels": True, **OVERLAP}
    calls = match_transformers(simulated_config(kind, FAMILY, run={"bf16": True}, **layout), worker)
    assert calls & CALLS == (CALLS if worker is WithTheLibrary else set())


@pytest.mark.slow
def test_a_delta_net_never_waits_for_the_device():
    config = simulated_config("cuda", FAMILY, run={"bf16": True})
    waits = waits_in_an_update(config)
    assert waits and not [line for line in waits if "delta" in str(line)]


def refuses_backward(*args, **kwargs):
    def refuse(grad):
        raise RuntimeError("This Triton is wrong on this GPU.\nMore text.")

    output, final = right(*args, **kwargs)
    output.register_hook(refuse)
    return output, final


def loses_the_final_gradient(*args, **kwargs):
    output, final = right(*args, **kwargs)
    return output, final.detach()


def ignores_the_initial_state(*args, initial_state, **kwargs):
    return right(*args, initial_state=None if initial_state is None else 0 * initial_state, **kwargs)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (right, None),
        (refuses_backward, "RuntimeError: This Triton is wrong on this GPU. See"),
        (loses_the_final_gradient, "disagrees with plain maths in its gradient"),
        (ignores_the_initial_state, "disagrees with plain maths in its output"),
    ],
)
def test_a_rule_that_fails_or_disagrees_gives_way_alone(monkeypatch, rule, cause):
    for name, module in linear_attention.modules(rule).items():
        monkeypatch.setitem(sys.modules, name, module)
    offered, widths = with_linear_attention(FusedKernels()), Widths(deltas=[DeltaSizes(1, 2, 32, 16, 4)])
    fused, notices = with_optional(FusedKernels(), offered, torch.device("cpu"), torch.bfloat16, widths)
    assert fused.delta_convolution and fused.delta_norm and bool(fused.delta_rule) == (cause is None)
    assert [cause in text and "plain form of the delta rule," in text for text in notices] == [True] * bool(
        cause
    )


def test_tuning_is_announced_only_where_it_will_happen(monkeypatch):
    default, plain = RoleConfig(), RoleConfig().with_keys(fused_kernels=False)
    monkeypatch.setitem(sys.modules, "fla", None)
    assert not tuning_notices("cuda", [default])
    monkeypatch.setitem(sys.modules, "fla", linear_attention.modules()["fla"])
    assert "several minutes" in tuning_notices("cuda", [plain, default])[0]
    assert (
        tuning_notices("cuda", [plain])
        == tuning_notices("cuda", [])
        == tuning_notices("cpu", [default])
        == []
    )
