"""One update on agents' episodes, as a forest and as plain sequences: python -m benchmarks.forest

A dense model takes the same time on any text, so the tokens are random. Sequences that share nothing cost
the same for every episode, so they are timed on a few episodes and scaled, unless --whole is given.
"""

import argparse
from functools import partial

import numpy as np

from benchmarks.resident import settled_clock
from benchmarks.tables import describe_machine, print_table
from benchmarks.workloads import MODEL
from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.run.setup import describe_roles, load_tokenizer, open_sources

GROUPS, EPISODES, TURNS = 2, 8, 6
SYSTEM, QUESTION, SAMPLED, TOOL_REPLY = 1000, 30, 40, 20  # tokens
BUDGET = 8192


def draw_episodes():
    """The group of each, and each turn's context and sampled ids."""
    new = partial(np.random.default_rng(0).integers, 100, 30_000, dtype=np.int32)
    system, episodes = new(SYSTEM), []
    for group in range(GROUPS):
        prompt = np.concatenate([system, new(QUESTION)])
        for _ in range(EPISODES):
            turns = [(prompt, new(SAMPLED))]
            while len(turns) < TURNS:
                turns.append((np.concatenate([*turns[-1], new(TOOL_REPLY)]), new(SAMPLED)))
            episodes.append((group, turns))
    return episodes


def distinct_tokens(episodes):
    """The nodes of a plain trie of every turn's inputs."""
    nodes = {}
    for context, ids in (turn for _, turns in episodes for turn in turns):
        node = -1
        for token in [*context, *ids[:-1]]:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def by_episode(episodes):
    return [Sample.of_turns(group, turns) for group, turns in episodes]


def by_turn(episodes):
    return [Sample(group, *turn) for group, turns in episodes for turn in turns]


# The settings, the samples, and how many episodes are timed.
BATCHINGS = {
    "Forest": ({"max_packing_token_size": BUDGET}, by_episode, GROUPS * EPISODES),
    "One sequence an episode": ({"share_prompt": False}, by_episode, 2),
    "One sequence a turn": ({"share_prompt": False}, by_turn, 1),
}


def timed_update(args, rl, samples):
    """The tokens computed, the seconds of the passes, and the seconds of the optimizer's step."""
    config = config_from_dict(
        {
            "megatron_training": {"stage": "ray_grpo", "device": args.device, "load": args.model},
            "rl_config": {"n_samples_per_prompt": EPISODES, "init_kl_coef": 0, **rl},
            "generate_config": {"backend": "builtin"},
        }
    )
    sources = open_sources(config, describe_roles(config, print), load_tokenizer(config))
    loss = partial(policy_loss, rl=config.rl, kl_coef=0.0)
    with Cluster(args.device) as cluster:
        actor = start_roles(config, sources, cluster)["actor"]
        for batch in ([Sample(0, np.arange(32), np.arange(32))], samples):  # the first warms up
            targeted = weighted([s.with_targets(advantage=1, sampler_log_prob=0) for s in batch], True)
            start = settled_clock(args.device)
            terms = actor.backward(targeted, loss)
            passes = settled_clock(args.device) - start
            actor.step(0.0)
            step = settled_clock(args.device) - start - passes
    return terms["tokens/computed"], passes, step


def measure(args):
    episodes, rows, seconds = draw_episodes(), [], []
    distinct = distinct_tokens(episodes)
    for name, (rl, as_samples, count) in BATCHINGS.items():
        timed = episodes if args.whole else episodes[:count]
        tokens, passes, step = timed_update(args, rl, as_samples(timed))
        scale = len(episodes) // len(timed)
        seconds.append(passes * scale + step)
        rows.append(
            {
                "Batching": name,
                "Tokens computed": f"{tokens * scale:,}",
                "Of the distinct tokens": f"{tokens * scale / distinct:.3f}",
                "Episodes timed": f"{len(timed)} of {len(episodes)}",
                "Update, s": f"{seconds[-1]:.1f}",
                "Of the forest's": f"{seconds[-1] / seconds[0]:.1f}",
            }
        )
    print(f"{describe_machine(args.device)}.\nThe episodes have {distinct:,} distinct tokens.\n")
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--whole", action="store_true", help="time every episode in every batching")
    quiet_libraries()
    try:
        measure(parser.parse_args())
    except UserError as error:
        parser.error(str(error))
