"""The plain delta kernel against transformers' token-by-token form, one segment at a time."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_5 import modeling_qwen3_5 as plain

from mindspeed_rl_port.devices import delta_rule
from mindspeed_rl_port.devices.delta_kernel import DeltaKernel
from mindspeed_rl_port.devices.delta_rule import Segments, chunked_rule

CPU = torch.device("cpu")
KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 4, 8, 6
AROUND_THE_CHUNK = (1, 64, 2, 129, 63, 65, 128, 3)


def draw(lengths, rates=(0.001, 0.01, 0.1, 20.0)):
    torch.manual_seed(0)
    rows = sum(lengths)
    query, key = torch.randn(2, rows, KEY_HEADS, KEY_DIM)
    log_decay, strength = -torch.rand(rows, HEADS) * torch.tensor(rates), torch.rand(rows, HEADS)
    states = torch.randn(len(lengths), HEADS, KEY_DIM, VALUE_DIM)
    return [query, key, torch.randn(rows, HEADS, VALUE_DIM), log_decay, strength, states]


def token_by_token(query, key, value, log_decay, strength, initial, segments):
    query, key = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (query, key))
    parts = (x[None].split(segments.lengths, 1) for x in (query, key, value, log_decay, strength))
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    results = [
        plain.torch_recurrent_gated_delta_rule(*own, initial_state=state, **options)
        for *own, state in zip(*parts, initial.split(1), strict=True)
    ]
    return torch.cat([output[0] for output, _ in results]), torch.cat([final for _, final in results])


def with_gradients(function, inputs, *rest):
    leaves = [x.clone().requires_grad_() for x in inputs]
    results = function(*leaves, *rest)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(x.shape, generator=generator) for x in results]
    return *results, *torch.autograd.grad(results, leaves, grads)


def assert_alike(ours, theirs):
    errors = [float((a - b).detach().norm() / b.detach().norm()) for a, b in zip(ours, theirs, strict=True)]
    assert all(error < 1e-5 for error in errors), errors


@pytest.mark.parametrize("slab", [1, 3 * HEADS, 64 * HEADS], ids=["single chunks", "bands", "one slab"])
def test_outputs_states_and_every_gradient(monkeypatch, slab):
    monkeypatch.setattr(delta_rule, "CPU_SLAB", slab)
    inputs, segments = draw(AROUND_THE_CHUNK), Segments(AROUND_THE_CHUNK, HEADS, CPU)
    assert_alike(*(with_gradients(rule, inputs, segments) for rule in (chunked_rule, token_by_token)))


def test_a_run_of_one_token_at_full_strength():
    """Equal keys are the worst case for the inverse within a chunk."""
    inputs, segments = draw([150], rates=[0.0] * HEADS), Segments((150,), HEADS, CPU)
    inputs[1], inputs[4] = inputs[1][:1] + 0.05 * inputs[1], torch.full((150, HEADS), 0.99)
    assert_alike(*(with_gradients(rule, inputs, segments) for rule in (chunked_rule, token_by_token)))


@pytest.mark.parametrize(("rows", "width"), [(9, 4), (3, 4), (1, 4), (5, 1)])
def test_the_convolution(rows, width):
    def theirs(rows, weight):
        return plain.causal_conv1d_fn(rows.T[None], weight, activation="silu")[0].T

    inputs = torch.randn(rows, 5), torch.randn(5, width)
    assert_alike(with_gradients(DeltaKernel().convolution, inputs), with_gradients(theirs, inputs))


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **kwargs or {})


def test_launches_follow_the_longest_segment_and_only_the_inputs_are_kept(monkeypatch):
    monkeypatch.setattr(delta_rule, "CPU_SLAB", 64 * HEADS)

    def launches(*lengths):
        inputs = draw(lengths)
        with Launches() as mode:
            with_gradients(chunked_rule, inputs, Segments(lengths, HEADS, CPU))
        return mode.count

    assert launches(*[128] * 20) == launches(128, 128)
    assert launches(64 * 12, 64) - launches(64 * 2, 64) == 3 * 10  # forward, again, and backward

    inputs, kept = [x.requires_grad_() for x in draw([640])], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
        chunked_rule(*inputs, Segments((640,), HEADS, CPU))
    assert sum(kept) < 1.25 * sum(x.nbytes for x in inputs)
