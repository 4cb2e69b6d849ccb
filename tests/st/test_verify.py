"""`msrl verify` passes a right layout, and catches each planted fault."""

import re
from dataclasses import replace

import numpy as np
import pytest

from mindspeed_rl_port.commands import verify
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.engine import engine
from mindspeed_rl_port.packing.layout import NONE
from tests.tiny import Probe, make_config, model_folder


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


class NoSumOverSequenceShards(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        self.engines["actor"].model.chunks[0].decoder.layers[
            1
        ].input_layernorm.weight.sequence_parallel = False


class NoSumOverReplicas(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        self.engines["actor"].modules[0].finish_grad_sync = lambda *args, **kwargs: None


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


def test_tiny_cuts_a_layout_of_256_ranks(capsys):
    assert (
        main(
            ["verify", "--tiny", "--config-name", "grpo_deepseek_r1_671b_A3", "megatron_training.bf16=false"]
        )
        == 0
    )
    assert (
        "on 16 cpu rank(s) with transformers in fp32: DP 2, TP 4, PP 2, CP 1, EP 2."
        in capsys.readouterr().out
    )


def test_layers_are_cut_until_the_reference_fits(monkeypatch, capsys):
    monkeypatch.setattr(verify, "CPU_RANK_BYTES", 0)
    memory = verify.host_bytes() * 2 // 3
    monkeypatch.setattr(verify, "REFERENCE_BYTES", memory // 33_000)  # the ends and three layers
    assert verify.run(make_config(model_folder(num_hidden_layers=6), pp=2), tiny=False) == 0
    assert "(3 of 6 layers)" in capsys.readouterr().out
