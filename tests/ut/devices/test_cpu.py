"""The CPU's products, threads and allocator."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from mindspeed_rl_port.compat import fixes
from mindspeed_rl_port.devices import host, matmul


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture
def without_bf16(monkeypatch):
    monkeypatch.setattr(matmul, "cpu_multiplies_bf16", lambda: False)


def test_a_widened_product_is_the_exact_one_rounded(without_bf16):
    left, right = draw(5, 1, 300).bfloat16(), draw(300, 7).bfloat16()
    product = matmul.matmul(left, right)
    assert product.dtype == torch.bfloat16
    torch.testing.assert_close(product.double(), left.double() @ right.double(), rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [(1, 1), (3, 50)])
@pytest.mark.parametrize("outputs_at_once", [32, 70])
def test_a_fixed_linear_layer_loses_no_precision(without_bf16, monkeypatch, dtype, rows, outputs_at_once):
    monkeypatch.setattr(matmul, "_MOST_PACKED_OUTPUTS", outputs_at_once)
    weight, bias = (draw(70, 33) * 10 ** torch.linspace(-8, 1, 33)).to(dtype), draw(70).to(dtype)
    inputs = draw(*rows, 33)
    exact = inputs.double() @ weight.double().T + bias.double()
    torch.testing.assert_close(matmul.fixed_linear(weight, bias)(inputs).double(), exact, rtol=0, atol=2e-5)


@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False)])
def test_large_products_through_onednn_are_exact_and_keep_autograd(monkeypatch, turned):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    left, right = (
        x.T if turn else x for x, turn in zip((draw(256, 256), draw(256, 256) + 1), turned, strict=True)
    )
    exact = left.double() @ right.double()
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(
            matmul.matmul(left[:, None], right)[:, 0].double(), exact, rtol=0, atol=2e-4
        )
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
    matmul.matmul(left.requires_grad_(), right).sum().backward()
    torch.testing.assert_close(left.grad[0], right.sum(1), rtol=0, atol=2e-3)


def test_the_norm_of_an_embeddings_gradient_keeps_its_digits():
    gradient = draw(50_000, 600)
    norm, _ = fixes._l2_norm(0, None, [[gradient]])
    assert norm.item() == pytest.approx(gradient.double().norm().item(), rel=5e-6)


@pytest.mark.parametrize(
    ("quota", "stated", "threads"),
    [
        ("250000 100000", None, [3]),
        ("250000 100000", "8", []),
        ("max 100000", None, []),
        ("-1 100", None, []),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, quota, stated, threads):
    (tmp_path / "cpu.max").write_text(quota)
    chosen = []
    monkeypatch.setattr(host, "_CPU_QUOTA_FILES", [[tmp_path / "absent"], [tmp_path / "cpu.max"]])
    monkeypatch.setattr(
        host, "torch", SimpleNamespace(get_num_threads=lambda: 64, set_num_threads=chosen.append)
    )
    monkeypatch.setattr(host, "os", SimpleNamespace(environ={"OMP_NUM_THREADS": stated} if stated else {}))
    host.fit_threads_to_quota()
    assert chosen == threads


@pytest.mark.parametrize(("environment", "changed"), [({}, True), ({"MALLOC_TRIM_THRESHOLD_": "0"}, False)])
def test_the_users_malloc_settings_win(monkeypatch, environment, changed):
    settings = {}
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(mallopt=settings.__setitem__))
    monkeypatch.setattr(host, "os", SimpleNamespace(environ=environment))
    host.keep_freed_memory()
    assert bool(settings) == changed
