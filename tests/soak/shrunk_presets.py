"""A cluster preset with a tiny model and few ranks, on the simulated device and on the CPU.

    python -m tests.soak.shrunk_presets PRESET [--data FILE]

runs the preset's own command on Ray, stops it, resumes it, and compares its updates with a CPU's.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.mindspeed.model_blocks import hf_config_from_block
from mindspeed_rl_port.errors import show
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.verify.shrink import save_random_model, tiny_architecture
from simulator.cluster import SimulatedCluster
from simulator.launch import IMPORT_PATHS, simulating
from simulator.tiny_tokenizer import save_tiny_tokenizer
from tests.support.paths import ROOT
from tests.support.recorded_run import QUESTIONS, STOPS, read_rows, write_rows
from tests.support.tiny import Probe

CHECKSUM = "tests.support.user_functions:checksum"
TIMEOUT_S = 600
# Adam's step is then close to linear in the gradient, and far above the rounding of the weights.
EXACT = {
    "megatron_training.bf16": False,
    "megatron_training.lr": 0.3,
    "megatron_training.adam_eps": 1.0,
    "generate_config.dtype": "float32",
    "generate_config.backend": "vllm",
}


def shrinking(name, folder, widest_tp=2):
    """Overrides of sizes and paths only. Each parallel size above 1 becomes 2, and TP up to `widest_tp`."""
    preset = load_config(name)
    actor, rl, generate = preset.actor, preset.rl, preset.generate
    most = {"tensor_model": widest_tp, "pipeline_model": 2, "context": 2, "expert_model": 2}
    sizes = {
        f"{kind}_parallel_size": min(actor.value_of(f"{kind}_parallel_size"), most[kind]) for kind in most
    }
    ranks = math.prod(sizes.values())
    ranks *= 2 if ranks <= widest_tp and actor.layout.data_parallel_size > 1 else 1

    fields = hf_config_from_block(actor) | {"num_hidden_layers": 3, "num_attention_heads": 2 * widest_tp}
    fields["num_key_value_heads"] = widest_tp * (2 if actor.block.multi_latent_attention else 1)
    few = {"num_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    fields = tiny_architecture(fields | {key: few[key] for key in few.keys() & fields.keys()}, actor)
    save_random_model(fields | {"eos_token_id": STOPS}, folder / "model")
    save_tiny_tokenizer(folder / "model")

    row = {"chosen": "yes", "rejected": "no!"} if preset.algorithm == "dpo" else {"answer": "1"}
    run = {
        **dict.fromkeys(("model", *actor.block.model_fields_set)),
        **sizes,
        "num_layer_list": actor.layout.num_layer_list and "1,2",
        "noop_layers": "1" if actor.layout.noop_layers else None,
        "load": folder / "model",
        "save": folder / "run",
        "data_path": write_rows(folder / "rows.jsonl", [{"question": text, **row} for text in QUESTIONS]),
        "valid_data_path": preset.data.valid_data_path and folder / "rows.jsonl",
        "global_batch_size": 2,
        "train_iters": 1,
    }
    overrides = {f"megatron_training.{key}": value for key, value in run.items()}
    overrides["rl_config.actor_resource.num_npus"] = ranks
    if preset.on_policy:
        engine_tp = min(generate.infer_tensor_parallel_size, 2)
        # A random model solves nothing, so a second verifier makes its rewards differ.
        overrides |= {
            "rl_config.verifier_function": [*rl.verifier_function, CHECKSUM],
            "rl_config.filter_groups_metric": CHECKSUM,
            "rl_config.verifier_parallel": 1,
            "rl_config.n_samples_per_prompt": 4,
            "rl_config.mini_batch_size": 1 if rl.mini_batch_size < preset.run.global_batch_size else None,
            "rl_config.overlong_buffer": rl.overlong_buffer and 2,
            "generate_config.sampling_config.max_tokens": 8,
            "generate_config.infer_tensor_parallel_size": engine_tp,
            "generate_config.infer_expert_parallel_size": min(
                generate.infer_expert_parallel_size, ranks // engine_tp
            ),
        }
    return overrides


def as_arguments(overrides):
    return [f"{key}={show(value)}" for key, value in overrides.items()]


class WithVllm(Probe):
    def __init__(self, *args):
        sys.path += IMPORT_PATHS["cuda"]
        super().__init__(*args)


def run_forked(name, overrides):
    config = load_config(name, overrides=as_arguments(overrides))
    kind, before = config.run.device, list(sys.path)
    sys.path += IMPORT_PATHS["cuda"]  # the controller looks for vLLM too, but must not find torch-npu
    try:
        with ForkedCluster(TIMEOUT_S) if kind == "cpu" else SimulatedCluster(kind, TIMEOUT_S) as cluster:
            train(config, cluster, WithVllm)
    finally:
        sys.path[:] = before


def run_command(name, overrides):
    """As a user starts it: the preset's script, on a machine with as many simulated devices as it needs."""
    config = load_config(name, overrides=as_arguments(overrides))
    script = ROOT / "cli" / f"train_{config.algorithm}.py"
    subprocess.run(
        [sys.executable, script, "--config-name", name, *as_arguments(overrides)],
        env=os.environ | simulating(config.run.device, config.actor.layout.num_ranks),
        check=True,
    )


def errors_against_cpu(name, folder, run=run_forked, widest_tp=2, changes=()):
    """Of three updates, with a stop and a resume after the first. Returns the worst of each kind."""
    overrides = shrinking(name, folder, widest_tp) | EXACT | dict(changes)
    ours, plain = folder / "run", folder / "on_cpu"
    for iterations in (1, 3):
        run(name, overrides | {"megatron_training.train_iters": iterations})
    on_cpu = {"device": "cpu", "save": plain, "train_iters": 3}
    run_forked(name, overrides | {f"megatron_training.{key}": value for key, value in on_cpu.items()})

    # Iteration 0 is the evaluation before training, in a preset that has one.
    metrics = [
        [row for row in read_rows(path / "metrics.jsonl") if row["iteration"]] for path in (ours, plain)
    ]
    norms = torch.tensor([[row["actor/grad_norm"] for row in rows] for rows in metrics], dtype=torch.float64)
    assert norms.shape == (2, 3) and norms.min() > 0
    first, found, expected = (
        load_file(path / "model.safetensors") for path in (folder / "model", ours / "hf", plain / "hf")
    )
    assert found.keys() == expected.keys() == first.keys()
    steps = {name: (expected[name].double() - first[name]).norm() for name in first}
    # As in `msrl verify`, a tensor that hardly moves is allowed the rounding of its own weights.
    scales = {name: steps[name] + 2e-3 * first[name].norm() for name in first}
    gaps = {name: (found[name].double() - expected[name]).norm() for name in first}
    return {
        "gradient norm": float((norms[0] / norms[1] - 1).abs().max()),
        "whole update": math.hypot(*gaps.values()) / math.hypot(*steps.values()),
        "a tensor's update": max(float(gaps[name] / scales[name]) for name in first),
        "sampler": max(row["rollout/logprob_error"] for row in metrics[0]) - 1,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("--data", help="a file of prompts and answers, in place of a few made-up rows")
    args = parser.parse_args()
    quiet_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        data = {"megatron_training.data_path": args.data} if args.data else {}
        errors = errors_against_cpu(args.preset, Path(scratch), run_command, 4, data)
    print(", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    sys.exit(not max(errors.values()) <= 1e-4)
