"""Sliding windows and sinks, and what else gpt-oss has: biases, clamped experts and MXFP4 weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from mindspeed_rl_port.commands import verify
from mindspeed_rl_port.devices.kernel import WINDOW_TILE
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.models.layers import CoreAttention
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.verify.forest import forest_batch
from tests.support.device_cases import OVERLAP
from tests.support.recorded_run import record, run_config
from tests.support.tiny import (
    GROUPS,
    VOCAB,
    Probe,
    actor_source,
    assert_matches,
    make_config,
    model_folder,
    running_actor,
)

FOREST = forest_batch(VOCAB, first_group=len(GROUPS))
LONG = [(40, [30, 1, 7]), (3, [50]), (1, [1, 2])]  # a ring of two has pieces of up to 13 tokens
LATE = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
TP2_SP = {"tp": 2, "sp": True}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("window", "sizes"),
    [
        (4, {"cp": 2}),
        pytest.param(4, {}, marks=slow),
        pytest.param(1, {"cp": 2}, marks=slow),
        pytest.param(20, {"cp": 4}, marks=slow),
        pytest.param(45, {"cp": 4, "algo": "hybrid"}, marks=slow),
        pytest.param(68, {"cp": 3}, marks=slow),
        pytest.param(69, {"cp": 2}, marks=slow),
    ],
    ids=str,
)
def test_windows_within_a_piece_across_pieces_and_beyond_the_prompt(window, sizes):
    """The longest sample has 69 input tokens."""
    folder = model_folder("gpt_oss", sliding_window=window)
    assert_matches(folder, LONG, episodes=FOREST, sampling={"max_tokens": 50}, **sizes)


@pytest.mark.parametrize(
    ("family", "changes", "sizes"),
    [
        ("qwen2", LATE, {"pp": 2}),
        pytest.param("qwen3", LATE, {"cp": 3}, marks=slow),
        pytest.param("qwen3_moe", LATE, {"cp": 2, "ep": 2}, marks=slow),
        pytest.param("mistral", {"sliding_window": None}, TP2_SP, marks=slow),
    ],
    ids=["qwen2", "qwen3", "qwen3_moe", "mistral without one"],
)
def test_other_families(family, changes, sizes):
    assert_matches(model_folder(family, **changes), episodes=FOREST, **sizes)


@slow
@pytest.mark.parametrize(("heads", "kv_heads", "cp"), [(6, 2, 4), (9, 3, 2), (4, 2, 3), (4, 1, 6)])
def test_sinks_follow_their_heads_through_ulysses(heads, kv_heads, cp):
    folder = model_folder("gpt_oss", num_attention_heads=heads, num_key_value_heads=kv_heads)
    assert_matches(folder, updates=1, cp=cp, algo="ulysses")


@slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"dp": 2, **TP2_SP, **OVERLAP, "recompute_activation_function": True},
        {**TP2_SP, "moe_tp_extend_ep": True},
        {"dp": 4, "ep": 4},
    ],
    ids=["split", "whole", "one a rank"],
)
def test_each_bias_of_an_expert_counts_once(sizes):
    assert_matches(model_folder("gpt_oss", hidden_size=33), **sizes)


@slow
def test_a_window_longer_than_a_tile_and_a_rank_with_no_token():
    folder = model_folder("gpt_oss", sliding_window=200)
    limits = {"rl": {"max_prompt_length": 501}, "sampling": {"max_tokens": 250}, "micro_batch_size": 2}
    assert_matches(folder, [(500, [250, 3]), (1, [1])], updates=1, cp=2, **limits)


class Scores(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "flash_attention" in function.__name__:
            (blocks, _, queries, _), keys = args[0].shape, args[1].shape[2]
            self.count += blocks * queries * keys
        return function(*args, **(kwargs or {}))


class CountingScores(Probe):
    def infer(self, *args):
        with Scores() as self.scores:
            return super().infer(*args)

    def count(self):
        return self.scores.count


def test_attention_under_a_window_grows_linearly_with_the_length():
    limits = {
        "rl": {"max_prompt_length": 4001, "max_packing_token_size": 8000},
        "sampling": {"max_tokens": 2000},
    }
    config = make_config(model_folder("mistral", sliding_window=64, num_hidden_layers=1), **limits)
    with running_actor(config, CountingScores) as actor:
        for length in (1000, 4000):
            actor.infer(ragged_batch([(length, [length // 2] * 2)], VOCAB))
            (scores,) = actor.group.call_all("count")
            assert 64 < scores / (2 * length) < 64 + WINDOW_TILE  # for each token, with the prompt's once


class WindowTooLong(Probe):
    error = 1

    def __init__(self, *args):
        super().__init__(*args)
        for module in self.engines["actor"].chunks[0].modules():
            if isinstance(module, CoreAttention) and module.window:
                module.window += self.error


class WindowTooShort(WindowTooLong):
    error = -1


@pytest.mark.parametrize(
    ("family", "changes", "tiny", "worker"),
    [
        ("gpt_oss", {}, False, WindowTooLong),
        pytest.param("mistral", {}, True, WindowTooShort, marks=slow),
        pytest.param(
            "qwen2", LATE | {"num_hidden_layers": 6, "max_window_layers": 4}, True, WindowTooLong, marks=slow
        ),
        pytest.param("gpt_oss", {}, True, Probe, marks=slow),
    ],
    ids=["too long", "too short", "in late layers", "sound"],
)
def test_verify_catches_a_window_that_is_off_by_one(capsys, family, changes, tiny, worker):
    """Even one that is far longer than verify's samples."""
    config = make_config(
        model_folder(family, **changes | {"sliding_window": 4096}), run={"bf16": worker is Probe}
    )
    assert verify.run(config, tiny, worker) == (worker is not Probe)
    output = capsys.readouterr().out
    assert "Its window is cut from 4096 to 5" in output
    assert ("MISMATCH, first in update 1: log-probs" in output) == (worker is not Probe)


def edited(folder, target, **fields):
    file = shutil.copytree(folder, target) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return target


@pytest.fixture
def in_mxfp4(tmp_path):
    """A folder whose experts are random bytes, and the tensors that transformers makes of those."""
    plain = model_folder("gpt_oss", hidden_size=64, intermediate_size=96)
    folder = edited(plain, tmp_path / "mxfp4", quantization_config={"quant_method": "mxfp4"})
    stored, generator = load_file(plain / "model.safetensors"), torch.Generator().manual_seed(0)
    expected = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(120, 124, blocks.shape[:3], generator=generator).byte()
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(stored, folder / "model.safetensors")
    return folder, expected


def test_mxfp4_weights_are_read_as_transformers_reads_them(tmp_path, in_mxfp4):
    folder, expected = in_mxfp4
    record(run_config(tmp_path, "sft", model=folder, run={"train_iters": 0}, **TP2_SP))
    exported = tmp_path / "run" / "hf"
    torch.testing.assert_close(load_file(exported / "model.safetensors"), expected, rtol=0, atol=0)
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())


@slow
def test_verify_takes_mxfp4_weights(in_mxfp4):
    assert verify.run(make_config(in_mxfp4[0]), tiny=False) == 0


def test_mxfp4_weights_without_their_scales_are_refused(in_mxfp4):
    file, name = in_mxfp4[0] / "model.safetensors", "model.layers.1.mlp.experts.down_proj_scales"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if key != name}, file)
    with pytest.raises(UserError, match=f"down_proj_blocks needs {name}"):
        actor_source(make_config(file.parent)).reader()("model.layers.1.mlp.experts.0.down_proj.weight", ())


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window=0"),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types .* ministral"),
        ("mistral", {"quantization_config": {"quant_method": "mxfp4"}}, "only block-wise fp8 is read"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "has no sliding_window"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 2}, "layer_types has chunked_attention"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias=False"),
    ],
)
def test_what_we_would_get_wrong_is_refused_by_name(tmp_path, family, fields, named):
    with pytest.raises(UserError, match=named):
        actor_source(make_config(edited(model_folder(family), tmp_path / "model", **fields)))


@pytest.mark.parametrize(
    ("family", "changes", "keys", "named"),
    [
        ("qwen3", LATE, {}, "a sliding window in only some layers"),
        ("gpt_oss", {}, {}, "swiglu_limit and swiglu_alpha other than 7.0 and 1.702"),
        ("gpt_oss", {"layer_types": ["sliding_attention"] * 2}, {}, "a window in every even layer"),
        ("gpt_oss", {"rope_parameters": {"rope_type": "default"}}, {}, "any RoPE but plain YaRN"),
        ("gpt_oss", {"swiglu_limit": 7.0}, {"dp": 5}, "intermediate_size=24 among 5 ranks"),
        ("gpt_oss", {"swiglu_limit": 7.0}, {"lora_target_modules": "all-linear"}, "are not sent to vLLM"),
    ],
)
def test_what_vllm_would_get_wrong_is_refused_by_name(family, changes, keys, named):
    sections = {"generate_config": {"backend": "vllm"}}
    config = make_config(model_folder(family, **changes), run={"device": "cuda"}, sections=sections, **keys)
    with pytest.raises(UserError, match=f"(?s){named}.*generate_config.backend=builtin"):
        actor_source(config)
