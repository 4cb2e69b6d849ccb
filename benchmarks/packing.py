"""One update on padded rows, packed rows and shared prompts: python -m benchmarks.packing [--device cuda]

The model answers real questions until it stops, and each way of batching trains on those same answers.
"""

import argparse
from functools import partial
from statistics import median

from benchmarks.resident import settled_clock
from benchmarks.tables import describe_machine, print_table
from benchmarks.workloads import MODEL
from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.handle import Rollout, complete
from mindspeed_rl_port.rollout.turns import Request
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.run.setup import describe_roles, load_tokenizer, open_sources
from mindspeed_rl_port.weights.export import generation_settings

PROMPTS, SAMPLES, MAX_TOKENS = 2, 8, 256
BATCHINGS = {
    "padded rows": {"use_remove_padding": False, "share_prompt": False},
    "packed rows": {"share_prompt": False},
    "shared prompts": {},
}


def configure(args, **rl):
    run = {"stage": "ray_grpo", "device": args.device, "load": args.model, "data_path": args.data}
    return config_from_dict(
        {
            "megatron_training": run,
            "rl_config": {"n_samples_per_prompt": SAMPLES, "init_kl_coef": 0, **rl},
            "generate_config": {"backend": "builtin", "sampling_config": {"max_tokens": MAX_TOKENS}},
        }
    )


def sample_answers(actor, config, tokenizer):
    rows = load_examples(config, tokenizer).train
    rollout = Rollout(actor.group, generation_settings(config.actor, tokenizer)["eos_token_id"])
    rollout.load(actor.weights(), version=0)
    answers = complete(rollout, [Request(rows[i // SAMPLES].ids, seed=i) for i in range(PROMPTS * SAMPLES)])
    samples = [
        Sample(index // SAMPLES, answer.context, answer.ids).with_targets(
            sampler_log_prob=answer.log_probs, advantage=(-1) ** index
        )
        for index, answer in enumerate(answers)
    ]
    return weighted(samples, token_level=True)


def measure(args):
    samples, rows = [], []
    for name, rl in BATCHINGS.items():
        config = configure(args, **rl)
        tokenizer, loss = load_tokenizer(config), partial(policy_loss, rl=config.rl, kl_coef=0.0)
        sources = open_sources(config, describe_roles(config, print), tokenizer)
        with Cluster(args.device) as cluster:
            actor = start_roles(config, sources, cluster)["actor"]
            samples, seconds = samples or sample_answers(actor, config, tokenizer), []
            for batch in (samples[:SAMPLES], *[samples] * args.iterations):
                start = settled_clock(args.device)
                terms = actor.update(batch, loss, lr=0.0)
                seconds.append(settled_clock(args.device) - start)
        rows.append(
            {
                "Batching": name,
                "Tokens computed": terms["tokens/computed"],
                "Update, s": f"{median(seconds[1:]):.3g}",
                "Gradient norm": f"{terms['actor/grad_norm']:.3f}",
            }
        )
    answers = sorted(len(sample.response) for sample in samples)
    print(f"{describe_machine(args.device)}.")
    print(
        f"Prompts of {[len(sample.prompt) for sample in samples[::SAMPLES]]} tokens, answers of {answers}.\n"
    )
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", default="openai/gsm8k:main:test", help="anything that data_path takes")
    parser.add_argument("--iterations", type=int, default=3)
    quiet_libraries()
    try:
        measure(parser.parse_args())
    except UserError as error:
        parser.error(str(error))
