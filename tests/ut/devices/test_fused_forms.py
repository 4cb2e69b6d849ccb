from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices import compiled, compiled_forms, cpu, cuda, flash3, npu
from mindspeed_rl_port.devices.compiled_forms import COMPILED
from mindspeed_rl_port.devices.fused import FusedKernels, Softmax, plain_swiglu
from mindspeed_rl_port.devices.fused_check import Widths, names_of, with_optional
from mindspeed_rl_port.devices.grouped import GroupedLinear, TorchGemm
from mindspeed_rl_port.devices.kernel import plain_merge
from mindspeed_rl_port.devices.select import PLATFORMS
from mindspeed_rl_port.devices.tiled import TiledKernel
from mindspeed_rl_port.memory.stage import Forms, forms_on

CPU = torch.device("cpu")
FORMS = [form for form in vars(compiled_forms).values() if isinstance(form, compiled.Compiled)]


@pytest.fixture(autouse=True)
def no_graphs(monkeypatch):
    for form in FORMS:
        monkeypatch.setattr(form, "graphs", {})


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(compiled, "generate", lambda function: function)


def checked(optional, fused=FusedKernels(), dtype=torch.bfloat16):  # noqa: B008
    return with_optional(fused, optional, CPU, dtype, Widths())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_form_passes_its_check_and_the_check_reaches_every_kernel(uncompiled, dtype):
    every = replace(COMPILED, grouped_gemm=TorchGemm(), adam=True)
    assert checked(every, dtype=dtype) == (every, [])
    assert all(form.graphs for form in FORMS)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.function.__name__)
def test_a_wrong_kernel_gives_way_alone(uncompiled, monkeypatch, form):
    def wrong(*inputs, right=form.function):
        results = right(*inputs)
        return (*results[:-1], 1.2 * results[-1]) if isinstance(results, tuple) else results.mul_(1.2)

    monkeypatch.setattr(form, "function", wrong)
    fused, (notice,) = checked(COMPILED)
    (lost,) = set(names_of(COMPILED)) - set(names_of(fused))
    assert notice.startswith(f"Using the plain form of {lost},") and "disagrees with plain maths" in notice


def test_without_a_compiler_the_devices_own_forms_stay_and_one_notice_says_why(monkeypatch):
    def generate(function):
        raise OSError("no C compiler\nand a long trace")

    monkeypatch.setattr(compiled, "generate", generate)
    own = cpu.fused(RoleConfig())
    fused, (notice,) = checked(COMPILED, own)
    assert (
        fused == own and ", ".join(names_of(COMPILED)) in notice and "OSError: no C compiler. See" in notice
    )


@pytest.mark.parametrize(
    ("platform", "has_triton", "by_default"),
    [(cpu, True, False), (cuda, False, True), (npu, False, False), (npu, True, True)],
)
def test_the_key_overrides_the_devices_default(monkeypatch, platform, has_triton, by_default):
    monkeypatch.setattr(npu, "find_spec", lambda name: has_triton)
    for key, expected in ((None, by_default), (True, True), (False, False)):
        optional = platform.optional(RoleConfig().with_keys(fused_kernels=key))
        assert isinstance(optional.softmax, Softmax) if expected else not optional.softmax
        assert key is not False or optional == FusedKernels()


@pytest.mark.parametrize("kind", PLATFORMS)
def test_the_plan_expects_the_forms_that_a_device_offers(monkeypatch, kind):
    monkeypatch.setattr(npu, "find_spec", lambda name: False)
    keys = ("use_fused_rmsnorm", "use_fused_swiglu", "moe_grouped_gemm")
    for wanted, *values in product((None, True, False), *[(True, False)] * len(keys)):
        chosen = dict(zip(keys, values, strict=True))
        role = RoleConfig().with_keys(fused_kernels=wanted, transformer_impl="local", **chosen)
        offers = PLATFORMS[kind].fused(role), PLATFORMS[kind].optional(role)
        offered = {field for offer in offers for field, form in vars(offer).items() if form}
        assert forms_on(kind, role.kernels) == Forms(
            adam="adam" in offered,
            norm="norm" in offered or kind == "cuda",  # where torch's own is fused
            swiglu="swiglu" in offered,
            compiled={"softmax", "weighted_swiglu"} <= offered,
            grouped_gemm="grouped_gemm" in offered,
        )


def test_ascends_own_operator_is_kept_where_its_key_asks_for_it():
    optional = npu.optional(RoleConfig().with_keys(fused_kernels=True, use_fused_swiglu=True))
    assert optional == replace(COMPILED, swiglu=None, adam=True)


@pytest.mark.parametrize("starts", [(4, 74, 144), (0, 64, 200), (128, 64, 0)], ids=str)
@pytest.mark.parametrize("width", [8, 3], ids=["aligned", "unaligned"])
def test_grouped_gradients_are_added_wherever_the_buffer_has_them(starts, width):
    draw, counts = partial(torch.randn, generator=torch.Generator().manual_seed(0)), [5, 0, 3]
    rows, grad, buffer = draw(8, 8), draw(8, width), torch.ones(300)
    weights, expected = [draw(width, 8).requires_grad_() for _ in counts], buffer.clone()
    for weight, start, part, its_grad in zip(
        weights, starts, rows.split(counts), grad.split(counts), strict=True
    ):
        weight.main_grad = buffer[start : start + weight.numel()].view(weight.shape)
        expected[start : start + weight.numel()] += (its_grad.T @ part).flatten()
    GroupedLinear.apply(TorchGemm(), counts, True, rows, *weights).backward(grad)
    torch.testing.assert_close(buffer, expected)
    assert all(weight.grad_added_to_main_grad for weight in weights)


@pytest.mark.slow
def test_no_number_of_rows_compiles_again_and_no_number_of_widths_meets_the_limit():
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    with torch._dynamo.config.patch(recompile_limit=1), torch.compiler.set_stance("force_eager"):
        for width in (16, 24):
            for rows in (7, 0, 1, 2, width, 2 * width, 5000, 20000):
                wide = torch.randn(rows + 1, 1, 4 * width)
                for hidden in (wide[1:, :, : 2 * width], wide[..., : 2 * width].contiguous()[1:]):
                    torch.testing.assert_close(COMPILED.swiglu(hidden), plain_swiglu(hidden))
    assert graphs["unique_graphs"] - before == 2


@pytest.mark.slow
def test_the_merge_overwrites_its_own_rows_alone():
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    for rows in (slice(7, 14), slice(0, 30), slice(1, 40), slice(33, 35)):
        outputs, lses = torch.randn(40, 3, 8), torch.randn(3, 40).T
        block, expected = (outputs[rows].cos(), lses[rows].cos()), (outputs.clone(), lses.clone())
        expected[0][rows], expected[1][rows] = plain_merge(outputs[rows], lses[rows], *block)
        output, lse = COMPILED.merge(outputs[rows], lses[rows], *block)
        assert output.is_set_to(outputs[rows]) and lse.is_set_to(lses[rows])
        torch.testing.assert_close((outputs, lses), expected)
    assert graphs["unique_graphs"] - before == 2  # for rows that start their tensor, and for all others


@pytest.mark.parametrize("fault", [None, "import", "result"])
def test_flash_attention_3_stays_only_if_it_loads_and_agrees(monkeypatch, fault):
    """A stand-in for its build, behind torch's own switch."""

    def register():
        if fault == "import":
            raise ImportError("undefined symbol")
        return SimpleNamespace(remove=lambda: None)

    def forward(self, blocks):
        is_wrong = fault and attention.current_flash_attention_impl()
        return TiledKernel.forward(self, blocks._replace(scale=1.0) if is_wrong else blocks)

    monkeypatch.setattr(attention._registry, "_FLASH_ATTENTION_ACTIVE", None)
    monkeypatch.setitem(attention._registry._FLASH_ATTENTION_IMPLS, "FA3", register)
    monkeypatch.setattr(flash3, "find_spec", lambda name: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(cuda.CudaFlashKernel, "forward", forward)
    monkeypatch.setattr(cuda.CudaFlashKernel, "backward", TiledKernel.backward)
    (notice,) = flash3.try_flash_3(cuda.CudaFlashKernel(), CPU)
    assert attention.current_flash_attention_impl() == (None if fault else "FA3")
    assert {None: "Using FlashAttention 3.", "import": "undefined symbol", "result": "disagrees"}[
        fault
    ] in notice
