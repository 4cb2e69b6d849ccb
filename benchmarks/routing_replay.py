"""The sampler against the trainer in bf16, with and without replay: python -m benchmarks.routing_replay

Both updates take the same responses. Without --model, the weights are random, with Qwen3-30B-A3B's router.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.resident import settled_clock
from benchmarks.tables import describe_machine, print_table
from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.packing.routes import with_routes
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.handle import Rollout, complete
from mindspeed_rl_port.rollout.turns import Request
from mindspeed_rl_port.run.quiet import quiet_libraries
from simulator.tiny import actor_source
from simulator.tiny_tokenizer import save_tiny_tokenizer

PROMPT_TOKENS, SAMPLES = 32, 8


def configure(args, folder):
    random_model = {
        "model": "qwen3_30b_a3b",
        "load": folder,
        "num_layers": args.layers,
        "hidden_size": args.hidden,
        "num_attention_heads": args.hidden // 64,
        "num_query_groups": 2,
        "kv_channels": 64,
        "moe_ffn_hidden_size": args.hidden * 3 // 8,
        "padded_vocab_size": 4096,
        "init_method_std": args.hidden**-0.5,  # so that activations and the routers' logits are of order one
    }
    run = {"stage": "ray_grpo", "device": args.device, "bf16": True}
    sampling = {"max_tokens": args.tokens}
    return config_from_dict(
        {
            "megatron_training": run | ({"load": args.model} if args.model else random_model),
            "rl_config": {"n_samples_per_prompt": SAMPLES, "init_kl_coef": 0, "routing_replay": True},
            "generate_config": {"backend": "builtin", "dtype": "bfloat16", "sampling_config": sampling},
        }
    )


def sample_answers(actor, prompts):
    rollout = Rollout(actor.group, stop_ids=[])
    rollout.load(actor.weights(), version=0)
    contexts = np.random.default_rng(0).integers(actor.architecture.vocab_size, size=(prompts, PROMPT_TOKENS))
    requests = [Request(contexts[i // SAMPLES], seed=i, with_routes=True) for i in range(prompts * SAMPLES)]
    samples = [
        with_routes(
            Sample(i // SAMPLES, turn.context, turn.ids), [(turn.versions, turn.routes)]
        ).with_targets(sampler_log_prob=turn.log_probs, advantage=(-1) ** i)
        for i, turn in enumerate(complete(rollout, requests))
    ]
    return weighted(samples, token_level=True)


def measure(args, folder):
    save_tiny_tokenizer(Path(folder))
    config = configure(args, folder)
    loss, rows = partial(policy_loss, rl=config.rl, kl_coef=0.0), []
    with Cluster(args.device) as cluster:
        actor = start_roles(config, {"actor": actor_source(config)}, cluster)["actor"]
        replayed = sample_answers(actor, args.prompts)
        actor.backward(replayed[:SAMPLES], loss)  # to warm up
        for name, samples in (("off", [replace(s, inputs={}) for s in replayed]), ("on", replayed)):
            start = settled_clock(args.device)
            terms = actor.backward(samples, loss)
            seconds = settled_clock(args.device) - start
            shown = [metric for metric in terms if metric.startswith(("rollout/logprob_gap", "routing/"))]
            rows.append(
                {"Replay": name, "Backward, s": f"{seconds:.3g}"} | {m: f"{terms[m]:.4f}" for m in shown}
            )
    print(f"{describe_machine(args.device)}. {len(replayed)} responses of {args.tokens} tokens.\n")
    print_table([dict.fromkeys(rows[-1], "") | row for row in rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--model", help="a folder or hub id of a model with experts that fits one device")
    parser.add_argument("--layers", type=int, default=4, help="of the random model")
    parser.add_argument("--hidden", type=int, default=128, help="of the random model, a multiple of 128")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64, help="of each response")
    quiet_libraries()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            measure(parser.parse_args(), scratch)
    except UserError as error:
        parser.error(str(error))
