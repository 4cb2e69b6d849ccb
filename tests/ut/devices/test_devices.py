import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices import cpu, cpu_attention, cpu_bf16_attention, cuda, npu, select, tiled
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.devices.fused_check import check_fused, names_of
from mindspeed_rl_port.devices.kernel import KernelInputs, Spans
from mindspeed_rl_port.devices.kernel_check import check_kernel, draw
from mindspeed_rl_port.errors import RunError, UserError
from simulator.vendors import ascend, flash
from simulator.vendors.maths import attend
from tests.support.tiny import make_config, model_folder

CPU = torch.device("cpu")


@pytest.fixture
def stand_ins():
    if "torch_npu" in sys.modules:
        pytest.skip("the real operators are installed")
    scope = torch.library._scoped_library
    with scope("aten", "IMPL") as aten, scope("npu", "FRAGMENT") as ops:
        flash.install(aten)
        ascend.install(ops)
        yield


@pytest.fixture
def machine(monkeypatch):
    def having(*kinds):
        for kind in ("cuda", "npu"):
            reason = None if kind in kinds else "there is none"
            monkeypatch.setattr(select.PLATFORMS[kind], "why_absent", lambda reason=reason: reason)

    return having


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "kernel",
    [
        *(cpu_attention.CpuFlashKernel, cpu_bf16_attention.CpuBf16Kernel),
        *(cuda.CudaFlashKernel, npu.FusionKernel, tiled.TiledKernel),
    ],
)
@pytest.mark.parametrize("windows", [False, True])
def test_every_kernel_passes_the_start_up_check(stand_ins, kernel, dtype, windows):
    check_kernel(kernel(), CPU, dtype, windows)


@pytest.mark.parametrize("operator", ["npu_fusion_attention", "npu_fusion_attention_grad"])
@pytest.mark.parametrize("error", [-1, 1])
def test_the_check_catches_a_band_that_is_off_by_one(stand_ins, monkeypatch, operator, error):
    body = getattr(ascend, f"_{operator}")

    def shifted(given):
        given.pre_tockens += error
        return body(given)

    monkeypatch.setattr(ascend, f"_{operator}", shifted)
    with pytest.raises(RunError, match="window attention kernel disagrees"):
        check_kernel(npu.FusionKernel(), CPU, torch.bfloat16, windows=True)


@pytest.mark.parametrize("scores", [1, 300])
def test_tiles_of_any_size_give_the_same_attention(monkeypatch, scores):
    monkeypatch.setattr(tiled, "TILE_SCORES", scores)
    for windows in (False, True):
        check_kernel(tiled.TiledKernel(), CPU, torch.float32, windows)


@pytest.mark.parametrize(("scores", "queries"), [(1, 2), (300, 4), (1500, 128)])
def test_bf16_tiles_of_any_size_give_the_same_gradients(monkeypatch, scores, queries):
    monkeypatch.setattr(cpu_bf16_attention, "TILE_SCORES", scores)
    monkeypatch.setattr(cpu_bf16_attention, "CAUSAL_TILE", queries)
    for windows in (False, True):
        check_kernel(cpu_bf16_attention.CpuBf16Kernel(), CPU, torch.bfloat16, windows)


@pytest.mark.parametrize("score", [200, 5000, -5000, 51_000])
def test_large_scores_cost_the_bf16_gradients_no_precision(score):
    """bf16 has steps of 1 at 200, and of 256 at 51,000. Biases on Q and K give such scores."""
    grad, query, key, value = draw([(40, 2, 16)] * 4, torch.bfloat16)
    query[..., 0], key[..., 0] = score / 5, 20
    leaves = [x.double().requires_grad_() for x in (query, key, value)]
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in leaves), is_causal=True
    )
    exact.transpose(0, 1).backward(grad.double())
    kernel, blocks = (
        cpu_bf16_attention.CpuBf16Kernel(),
        KernelInputs(query, key, value, Spans(True, (40,), (40,)), 0.25),
    )
    for ours, leaf in zip(kernel.backward(blocks, grad, *kernel.forward(blocks)), leaves, strict=True):
        assert (ours - leaf.grad)[..., 1:].norm() < 0.01 * leaf.grad[..., 1:].norm()


@pytest.mark.parametrize(
    ("operator", "mistake", "named"),
    [
        ("npu_fusion_attention", {"scale": 1.0}, "output"),
        ("npu_fusion_attention", {"atten_mask": None}, "output"),
        ("npu_fusion_attention", {"softmax_layout": ""}, "log-sum-exp"),
        ("npu_fusion_attention_grad", {"softmax_layout": ""}, "query gradient"),
        ("npu_fusion_attention_grad", {"scale_value": 1.0}, "query gradient"),
    ],
)
def test_the_check_catches_each_ascend_trap(stand_ins, monkeypatch, operator, mistake, named):
    body = getattr(ascend, f"_{operator}")
    monkeypatch.setattr(ascend, f"_{operator}", lambda given: body(SimpleNamespace(**vars(given) | mistake)))
    with pytest.raises(RunError, match=f"attention kernel disagrees with plain maths in its {named}"):
        check_kernel(npu.FusionKernel(), CPU, torch.bfloat16)


def test_the_check_catches_a_backward_that_ignores_the_merge():
    class Forgetful(tiled.TiledKernel):
        def backward(self, blocks, grad, output, lse):
            return super().backward(blocks, grad, *self.forward(blocks))

    with pytest.raises(RunError, match="query gradient"):
        check_kernel(Forgetful(), CPU, torch.bfloat16)


def test_the_check_names_the_key_of_a_wrong_fused_operation():
    def swapped(hidden):
        up, gate = hidden.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    with pytest.raises(RunError, match=r"SwiGLU kernel .* set use_fused_swiglu=false"):
        check_fused(FusedKernels(swiglu=swapped), CPU, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_ascend_fusions_pass_the_start_up_check(stand_ins, dtype):
    role = RoleConfig().with_keys(**dict.fromkeys(npu.honoured_keys(RoleConfig()), True))
    check_fused(npu.fused(role), CPU, dtype)
    assert names_of(npu.fused(role)) == ["RMSNorm", "SwiGLU", "RoPE", "grouped GEMM"]


def test_the_flash_stand_in_has_the_real_traps(stand_ins):
    """Two queries on one key, aligned bottom-right, and a third row that no sequence covers."""
    query, key = torch.ones(3, 2, 8, dtype=torch.bfloat16), torch.ones(1, 2, 8, dtype=torch.bfloat16)
    bounds = (torch.tensor([0, 2]).int(), torch.tensor([0, 1]).int(), 2, 1, 0.0, True, False)
    output, lse, *_ = torch.ops.aten._flash_attention_forward(query, key, key, *bounds)
    assert lse.shape == (2, 3) and lse[:, 0].isposinf().all() and output[2].isnan().all()
    with pytest.raises(AssertionError):
        torch.ops.aten._flash_attention_forward(query.float(), key.float(), key.float(), *bounds)


@pytest.mark.parametrize(
    ("kernel", "blocks", "size"),
    [(npu.FusionKernel, 1100, 8), (cuda.CudaFlashKernel, 3, 12), (cuda.CudaFlashKernel, 3, 264)],
)
def test_inputs_beyond_a_kernels_limits_still_work(stand_ins, kernel, blocks, size):
    query, key, value = torch.randn(3, 2 * blocks, 2, size, generator=torch.Generator().manual_seed(0)).half()
    bounds = range(0, 2 * blocks + 1, 2)
    ours = kernel().forward(KernelInputs(query, key, value, Spans(True, (2,) * blocks, (2,) * blocks), 0.1))
    torch.testing.assert_close(ours, attend(query, key, value, bounds, bounds, "top-left", 0.1))


def test_spans_split_by_blocks_and_by_the_rows_of_either_side():
    parts = Spans(False, (1, 1, 1, 9, 2, 2), (1, 1, 1, 1, 4, 4)).split(most_blocks=2, most_rows=7)
    assert [(spans.query_lengths, queries, keys) for spans, queries, keys in parts] == [
        ((1, 1), slice(0, 2), slice(0, 2)),
        ((1,), slice(2, 3), slice(2, 3)),
        ((9,), slice(3, 12), slice(3, 4)),
        ((2,), slice(12, 14), slice(4, 8)),
        ((2,), slice(14, 16), slice(8, 12)),
    ]


@pytest.mark.parametrize(
    ("requested", "here", "cluster", "chosen"),
    [
        ("auto", [], None, "cpu"),
        ("auto", [], [], "cpu"),
        ("auto", [], ["npu"], "npu"),
        ("auto", ["cuda"], ["npu"], "cuda"),
        ("cpu", ["cuda"], ["cuda"], "cpu"),
        ("npu", ["npu"], None, "npu"),
        ("cuda", [], [], "cuda"),
    ],
)
def test_choosing_a_device(machine, requested, here, cluster, chosen):
    machine(*here)
    assert select.choose_device(requested, lambda: cluster) == chosen


def test_an_absent_device_is_refused_with_the_reason(machine):
    machine("cuda")
    with pytest.raises(UserError, match=r"megatron_training\.device=npu, but there is none"):
        select.choose_device("npu")
    with pytest.raises(UserError, match="cannot use its npu device: there is none"):
        select.activate("npu")


def test_a_rank_takes_the_device_of_its_local_rank(machine, monkeypatch):
    machine("cuda")
    calls = []
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "1"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    for name in ("set_device", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, name=name: calls.append((name, *args)))
    placed = SimpleNamespace(device=torch.device("cuda", 1))
    monkeypatch.setattr(torch, "empty", lambda size, device: placed)
    device = select.activate("cuda")
    device.release_memory()
    assert (device.place, device.backend) == (torch.device("cuda", 1), "nccl")
    assert type(device.kernel) is tiled.TiledKernel  # too old for flash attention
    assert calls == [("set_device", 1), ("synchronize",), ("empty_cache",)]
    os.environ["LOCAL_RANK"] = "2"
    with pytest.raises(UserError, match=r"Local rank 2 .* 2 cuda"):
        select.activate("cuda")


def test_deterministic_mode_is_set_before_the_device_is_touched(machine, monkeypatch):
    machine("npu")
    seen = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.utils, "deterministic", SimpleNamespace())
    monkeypatch.setattr(torch, "use_deterministic_algorithms", seen.append)
    monkeypatch.setattr(npu, "prepare", lambda: seen.append("prepared"))
    monkeypatch.setattr(select, "_take_device", lambda kind: CPU)
    select.activate("npu")
    select.activate("npu", deterministic=True)
    assert seen == ["prepared", True, "prepared"]


def test_transformer_engine_that_is_asked_for_and_missing_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", None)
    with pytest.raises(UserError, match="transformer_impl=local"):
        cuda.fused(RoleConfig().with_keys(transformer_impl="transformer_engine"))
    assert cuda.fused(
        RoleConfig().with_keys(transformer_impl="local", moe_grouped_gemm=True)
    ) == FusedKernels(adam=True)


@pytest.mark.parametrize(
    ("kind", "impl", "idle"),
    [
        ("cpu", "transformer_engine", "moe_grouped_gemm, transformer_impl, use_fused_swiglu"),
        ("cuda", "transformer_engine", "use_fused_swiglu"),
        ("cuda", "local", "use_fused_swiglu"),
        ("npu", "transformer_engine", "transformer_impl"),
        ("npu", "local", None),
    ],
)
def test_keys_with_no_effect_on_the_device_are_named(kind, impl, idle):
    keys = {"use_fused_swiglu": True, "moe_grouped_gemm": True, "npu_deterministic": True}
    config = make_config(model_folder(), run=keys, transformer_impl=impl)
    expected = [f"No effect on {kind}: {idle} (see docs/devices.md)."] if idle else []
    assert select.device_notices(config, kind) == expected


@pytest.mark.slow
def test_doctor_reports_versions_devices_and_kernels():
    command = [sys.executable, "-m", "mindspeed_rl_port", "doctor", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = {line[:20].strip(): line[20:] for line in done.stdout.splitlines()}
    assert (done.returncode, done.stderr) == (0, "")
    assert rows["torch"].startswith(torch.__version__.partition("+")[0])
    assert rows["bf16"] == rows["fp32"] == "ok: attention, windows, RMSNorm, SwiGLU, RoPE, Adam"


def test_doctor_fails_on_a_wrong_kernel_and_refuses_an_absent_device(machine, monkeypatch, capsys):
    from mindspeed_rl_port.commands import doctor

    class Unscaled(tiled.TiledKernel):
        def forward(self, blocks):
            return super().forward(blocks._replace(scale=1.0))

    machine()
    monkeypatch.setattr(cpu, "prepare", lambda: None)
    monkeypatch.setattr(cpu, "kernel", Unscaled)
    assert doctor.main([]) == 1
    assert "FAILED: The cpu attention kernel disagrees" in capsys.readouterr().out
    with pytest.raises(UserError, match="--device cuda: there is none"):
        doctor.main(["--device", "cuda"])
