"""`msrl verify` passes a right layout, and catches each planted fault."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.commands import verify
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.engine import engine
from mindspeed_rl_port.models import heads, low_rank
from mindspeed_rl_port.packing.layout import NONE, Layout, ranges
from mindspeed_rl_port.run.setup import load_tokenizer
from mindspeed_rl_port.verify import layout as compared_layout
from mindspeed_rl_port.verify.batches import rows_batch
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.verify.passages import PASSAGES
from mindspeed_rl_port.verify.reference import Reference
from tests.support.recorded_run import write_rows
from tests.support.tiny import Probe, actor_source, make_config, model_folder


class WrongLabelShift(Probe):
    """Shifts after the context-parallel split, which is wrong only at the edge of a piece."""

    def __init__(self, *args):
        super().__init__(*args)
        pack = engine.pack

        def shifted_late(stream, *args):
            packed = pack(stream, *args)
            rows, tokens, segments = packed.scored_rows, packed.tokens, packed.segments
            next_rows = (rows + 1).clamp(max=len(tokens) - 1)
            inside = (next_rows > rows) & (segments[next_rows] == segments[rows])
            return replace(packed, labels=tokens[next_rows].where(inside, packed.labels))

        engine.pack = shifted_late


class UnshiftedLabels(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        build = engine.build_stream

        def unshifted(*args):
            stream = build(*args)
            return replace(stream, labels=np.where(stream.labels == NONE, NONE, stream.tokens))

        engine.build_stream = unshifted


class ParentsOnly(Probe):
    """A segment's position forgets all ancestors but its parent, which only a forest shows."""

    def __init__(self, *args):
        super().__init__(*args)
        Layout.positions = property(
            lambda own: ranges(np.where(own.parents == NONE, 0, own.lengths[own.parents]), own.lengths)
        )


class NoSumOverSequenceShards(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        self.engines["actor"].chunks[0].decoder.layers[1].input_layernorm.weight.sequence_parallel = False


class NoSumOverReplicas(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        self.engines["actor"].replicas[0].finish_grad_sync = lambda *args, **kwargs: None


class StaleSampler(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        first = [(name, tensor.clone()) for name, tensor in self.engines["actor"].weights()]
        load = self.sampler.load
        self.sampler.load = lambda tensors: load(first)


@pytest.mark.parametrize(
    ("worker", "sizes", "first_check", "parameter"),
    [
        (WrongLabelShift, {"cp": 2}, "update 1: log-probs", "model.embed_tokens.weight"),
        (ParentsOnly, {}, "update 1: log-probs", "model.embed_tokens.weight"),
        (UnshiftedLabels, {}, "update 1: log-probs", "model.embed_tokens.weight"),
        (
            NoSumOverSequenceShards,
            {"tp": 2, "sp": True},
            "update 1: gradients",
            "model.layers.1.input_layernorm.weight",
        ),
        (NoSumOverReplicas, {"dp": 2}, "update 1: gradients", "model.embed_tokens.weight"),
        (StaleSampler, {}, "sampler after the weight sync", None),
    ],
)
def test_a_planted_fault_is_caught(capsys, worker, sizes, first_check, parameter):
    assert verify.run(make_config(model_folder(), **sizes), tiny=False, worker=worker) == 1
    output = capsys.readouterr().out
    assert f"MISMATCH, first in {first_check}" in output
    assert re.findall(r"first parameter that differs is (\S+)\.\n", output) == [parameter] * bool(parameter)


def command(tmp_path, text, *arguments):
    (tmp_path / "mine.yaml").write_text(text)
    return main(["verify", "--config-dir", str(tmp_path), "--config-name", "mine", *arguments])


def test_a_bf16_config_is_checked_in_both_precisions(tmp_path, capsys):
    config = make_config(model_folder("qwen3_moe"), run={"bf16": True}, tp=2, sp=True)
    assert command(tmp_path, config.to_yaml()) == 0
    output = capsys.readouterr().out
    assert "fp32: tolerance 0.0001" in output and "bf16: this layout matches" in output
    assert "on the real weights and the built-in passages, with every expert chosen." in output


class HalvedAdapterGradients(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        outer_sum = low_rank._outer_sum
        low_rank._outer_sum = lambda left, right: outer_sum(left, right) / 2


@pytest.mark.parametrize(("worker", "status"), [(Probe, 0), (HalvedAdapterGradients, 1)])
def test_lora_is_checked(capsys, worker, status):
    config = make_config(model_folder("qwen3_moe"), lora_target_modules="all-linear")
    assert verify.run(config, tiny=False, worker=worker) == status
    assert ("MISMATCH" in capsys.readouterr().out) == bool(status)


class ColdTeacher(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        if teacher := self.engines.get("teacher"):
            teacher._temperature = 1.0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tiny", "worker", "status"), [(False, Probe, 0), (True, Probe, 0), (False, ColdTeacher, 1)]
)
def test_a_teacher_is_checked_in_its_own_layout_and_precision(capsys, tiny, worker, status):
    teacher = {
        "load": str(model_folder("deepseek_v3")),
        "pipeline_model_parallel_size": 2,
        "bf16": not status,
    }
    rl = {"use_integrated_worker": False}
    config = make_config(model_folder(), rl=rl, sections={"teacher_config": teacher})
    assert verify.run(config, tiny, worker) == status
    output = capsys.readouterr().out
    assert "deepseek_v3 teacher (2 of 2 layers) on 2 cpu rank(s)" in output
    assert ("MISMATCH, first in teacher: log-probs" if status else "teacher: log-probs, mean") in output


def test_tiny_checks_bf16_too(capsys):
    config = make_config(model_folder("deepseek_v3"), run={"bf16": True})
    assert verify.run(config, tiny=True) == 0
    assert "bf16: on random weights and random tokens, with every expert" in capsys.readouterr().out


def coarse(tensor, bits=4):
    """A bf16 tensor with only this many of its 8 significant bits. Any other is left alone."""
    if tensor.dtype != torch.bfloat16:
        return tensor
    mantissa, exponent = torch.frexp(tensor.detach().float())
    return (
        tensor + (torch.ldexp((mantissa * 2**bits).round() / 2**bits, exponent) - tensor.detach()).bfloat16()
    )


class CoarseActivations(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        for layer in self.engines["actor"].chunks[0].decoder.layers:
            layer.input_layernorm.register_forward_hook(lambda module, inputs, output: coarse(output))


class OneGradientTooSmall(Probe):
    def backward(self, *args):
        terms = super().backward(*args)
        weight = self.engines["actor"].chunks[0].decoder.layers[1].input_layernorm.weight
        if weight.dtype == torch.bfloat16:
            weight.main_grad *= 0.85
        return terms


class CoarseHeadGradient(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        backward = heads._LogProbs.backward

        def coarsened(*args):
            d_hidden, d_weight, *others = backward(*args)
            return d_hidden, coarse(d_weight, bits=2), *others

        heads._LogProbs.backward = staticmethod(coarsened)


@pytest.mark.parametrize(
    ("worker", "first_check", "parameter"),
    [
        (CoarseActivations, "log-probs, mean", None),
        (OneGradientTooSmall, "gradients", "model.layers.1.input_layernorm.weight"),
        (CoarseHeadGradient, "gradients", "lm_head.weight"),
    ],
)
def test_a_fault_that_only_bf16_has_is_caught(capsys, worker, first_check, parameter):
    assert verify.run(make_config(model_folder(), run={"bf16": True}), tiny=False, worker=worker) == 1
    output = capsys.readouterr().out
    assert "fp32: this layout matches" in output
    assert f"bf16: MISMATCH, first in update 1: {first_check}" in output
    assert parameter is None or f"differs is {parameter}." in output


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_the_yardstick_is_what_transformers_computes_when_it_is_loaded_in_bf16(family):
    config = make_config(model_folder(family))
    (sample,) = ragged_batch([(9, [30])], 101)
    options = {"attn_implementation": "sdpa", "experts_implementation": "eager", "dtype": torch.bfloat16}
    model = AutoModelForCausalLM.from_pretrained(config.actor.load, **options)
    reference = Reference(actor_source(config), config.actor, temperature=1.0)
    math_kernel = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)  # which sums in fp32
    with torch.no_grad(), math_kernel:
        logits = model(torch.tensor([[*sample.prompt, *sample.response]])).logits[0, 8:-1]
        ours, exact = reference.distributions(sample, bf16=True), reference.distributions(sample)
    assert (ours - logits.double().log_softmax(-1)).abs().mean() < 0.1 * (ours - exact).abs().mean()


QUESTION, ANSWER = "What is 6 times 7?", "Six sevens are forty-two, so the answer is 42."


@pytest.mark.parametrize(
    ("stage", "row", "texts"),
    [
        ("ray_grpo", {"question": QUESTION, "answer": ANSWER}, [QUESTION, ANSWER]),
        ("ray_grpo", {"prompt": [{"role": "user", "content": QUESTION}]}, [QUESTION]),
        ("sft", {"question": QUESTION, "answer": ANSWER}, [QUESTION, ANSWER]),
        (
            "dpo",
            {"prompt": QUESTION, "chosen": ANSWER, "rejected": "It is 41."},
            [QUESTION, ANSWER, "is 41."],
        ),
    ],
)
def test_the_bf16_batch_is_the_text_of_the_users_rows(tmp_path, stage, row, texts):
    run = {"data_path": write_rows(tmp_path / "rows.jsonl", [row]), "seq_length": 256}
    config = make_config(model_folder(), stage, run, sampling={"max_tokens": 200})
    tokenizer = load_tokenizer(config)
    samples = rows_batch(config, tokenizer)
    found = [tokenizer.decode([*sample.prompt, *sample.response]) for sample in samples]
    assert all(any(text in whole for whole in found) for text in texts)
    assert len(samples) >= 5 and min(min(len(s.prompt), len(s.response)) for s in samples) > 0


@pytest.mark.parametrize("exists", [True, False])
def test_the_report_names_the_text_that_it_used(tmp_path, capsys, exists):
    path = tmp_path / "rows.jsonl"
    if exists:
        write_rows(path, [{"question": question, "answer": answer} for question, answer in PASSAGES[:2]])
    assert verify.run(make_config(model_folder(), "sft", {"bf16": True, "data_path": str(path)}), False) == 0
    output = capsys.readouterr().out
    assert (f"real weights and the first rows of {path}." in output) == exists
    assert (f"bf16 cannot be checked on the first rows of {path}." in output) != exists


CLUSTER = """
megatron_training: {model: qwen25_7b, load: /no/such/folder, sequence_parallel: true, bf16: false}
actor_config: {tensor_model_parallel_size: 2, pipeline_model_parallel_size: 2, context_parallel_size: 2}
rl_config: {n_samples_per_prompt: 4}
"""


def test_tiny_runs_a_clusters_layout_without_its_weights(tmp_path, capsys):
    assert command(tmp_path, CLUSTER) == 2
    assert "Add --tiny" in capsys.readouterr().err
    assert command(tmp_path, CLUSTER, "--tiny") == 0
    assert "a tiny qwen2 model (2 of 28 layers) on 8 cpu rank(s)" in capsys.readouterr().out


@pytest.mark.slow
def test_tiny_cuts_a_layout_of_256_ranks(capsys):
    assert (
        main(
            ["verify", "--tiny", "--config-name", "grpo_deepseek_r1_671b_A3", "megatron_training.bf16=false"]
        )
        == 0
    )
    assert (
        "on 16 cpu rank(s) with transformers in fp64: DP 2, TP 4, PP 2, CP 1, EP 2."
        in capsys.readouterr().out
    )


def test_layers_are_cut_until_the_reference_fits(monkeypatch, capsys):
    monkeypatch.setattr(compared_layout, "CPU_RANK_BYTES", 0)
    memory = compared_layout.host_bytes() * 2 // 3
    monkeypatch.setattr(compared_layout, "REFERENCE_BYTES", memory // 33_000)  # the ends and three layers
    assert verify.run(make_config(model_folder(num_hidden_layers=6), pp=2), tiny=False) == 0
    assert "(3 of 6 layers)" in capsys.readouterr().out
