"""Draw configs and batches at random, valid or not. Each must match transformers or be refused by a rule.

python -m tests.soak.random_layouts [--count 300] [--first 0] [--lora-only]
"""

import argparse
import random
import sys
from collections import Counter
from itertools import count, islice, pairwise

import numpy as np
import torch

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.run.quiet import quiet_libraries
from tests.support.episodes import around_a_chunk, draw_episodes, samples_of
from tests.support.tiny import (
    FAMILIES,
    actor_source,
    lora_targets,
    make_config,
    model_folder,
    run_comparison,
    tiny_fields,
)

MOST_RANKS = 8
LONGEST_PROMPT, LONGEST_RESPONSE = 23, 16


def draw_model(rng, family, tp):
    shapes = [(4, 2), (4, 4), (6, 3), (9, 3), (8, 1), (6, 2), (12, 4), (6, 6)]
    heads, kv_heads = rng.choice([s for s in shapes if s[1] % tp == 0 or rng.random() < 0.05])
    model = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": heads * rng.choice([4, 8]),
        "num_hidden_layers": rng.choice([1, 2, 3, 4, 4]),
        "vocab_size": rng.choice([5, 61, 101, 128]),
        "tie_word_embeddings": rng.random() < 0.4,
    }
    model["pad_token_id"] = rng.choice([None, 0, 3])
    # A family may have no choice of KV heads.
    model["num_key_value_heads"] = shape_of(tiny_fields(family, **model)).kv_heads
    model |= {name: rng.choice(values) for name, values in FAMILIES[family].get("variants", {}).items()}
    if "rope_parameters" not in FAMILIES[family] and rng.random() < 0.3:
        kind = rng.choice(["llama3", "yarn", "linear"])
        extra = {"llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}.get(kind, {})
        extra |= {} if kind == "linear" else {"original_max_position_embeddings": 16}
        model["rope_parameters"] = {"rope_type": kind, "rope_theta": 1000.0, "factor": 8.0, **extra}
    return model


def draw_pipeline(rng, pp, layers):
    style = rng.choice(["even", "list", "virtual", "virtual", "noop"]) if pp > 1 else "even"
    if style == "list":
        cuts = [0, *sorted(rng.randint(0, layers) for _ in range(pp - 1)), layers]
        return {"num_layer_list": ",".join(str(b - a) for a, b in pairwise(cuts))}
    if style == "even":
        return {}
    round_size = pp * (2 if style == "virtual" else 1)
    spare = -layers % round_size + (rng.random() < 0.05)
    keys = {"noop_layers": rng.sample(range(layers + spare), spare)}
    return keys | ({"num_layers_per_virtual_pipeline_stage": 1} if style == "virtual" else {})


def draw_training(rng):
    keys = rng.choice(
        [
            {},
            {"recompute_granularity": "selective"},
            {
                "recompute_granularity": "full",
                "recompute_method": "uniform",
                "recompute_num_layers": rng.randint(1, 3),
            },
            {
                "recompute_granularity": "full",
                "recompute_method": "block",
                "recompute_num_layers": rng.randint(1, 3),
            },
        ]
    )
    distributed, overlap = rng.random() < 0.5, rng.random() < 0.5
    return keys | {
        "recompute_activation_function": rng.random() < 0.2,
        "use_distributed_optimizer": distributed,
        "overlap_grad_reduce": overlap,
        "overlap_param_gather": rng.random() < (0.6 if distributed and overlap else 0.02),
        "ddp_bucket_size": rng.choice([None, 500, 4000]),
        "attention_mask_type": rng.choice(["causal", "general"]),
        "micro_batch_size": rng.choice([None, 1, 2, 3, 8]),
    }


def draw_lora(rng, family, model):
    shape = shape_of(tiny_fields(family, **model))
    modules = {module for layer in range(shape.layers) for module in shape.linear_sizes(layer)}
    names = sorted({module.rpartition(".")[2] for module in modules})
    targets = rng.choice([lora_targets(family, rng.randrange(3)), rng.sample(names, rng.randint(1, 4))])
    return {
        "lora_target_modules": targets,
        "lora_r": rng.choice([1, 3, 8]),
        "lora_alpha": rng.choice([2, 16]),
    }


def draw(seed):
    rng = random.Random(seed)
    family = rng.choice(list(FAMILIES))
    sparse = shape_of(tiny_fields(family)).experts > 0
    dp = tp = pp = cp = MOST_RANKS
    while dp * tp * pp * cp > MOST_RANKS:
        dp, tp, pp, cp = (rng.choice([1, 1, 2, 2, 2, 3, 4]) for _ in range(4))
    model = draw_model(rng, family, tp)
    expert_sizes = [
        ep for ep in (1, 2, 4) if (sparse and dp * cp % ep == 0) or ep == 1 or rng.random() < 0.02
    ]
    settings = {
        "dp": dp,
        "tp": tp,
        "pp": pp,
        "cp": cp,
        "sp": rng.random() < (0.95 if sparse else 0.5),
        "algo": rng.choice(["ring", "ulysses", *["hybrid"] * (cp % 2 == 0 or rng.random() < 0.1)]),
        "ep": rng.choice(expert_sizes),
        "moe_tp_extend_ep": sparse and rng.random() < 0.5,
        **draw_pipeline(rng, pp, model["num_hidden_layers"]),
        **draw_training(rng),
        "rl": {
            "max_prompt_length": LONGEST_PROMPT + 1,
            "use_remove_padding": rng.random() < 0.7,
            "share_prompt": rng.random() < 0.7,
            "use_dynamic_bsz": rng.random() < 0.4,
            "max_packing_token_size": rng.choice([None, 39, 39, 50, 64, 100, rng.randint(20, 60)]),
        },
        "sampling": {"max_tokens": LONGEST_RESPONSE, "temperature": rng.choice([0.6, 1.0, 1.3])},
    }

    def length(longest):
        return rng.choice([1, 2, longest, rng.randint(1, longest), rng.randint(1, longest)])

    groups = [
        (length(LONGEST_PROMPT), [length(LONGEST_RESPONSE) for _ in range(rng.randint(1, 4))])
        for _ in range(rng.choice([1, 2, 3, 5]))
    ]
    if rng.random() < 0.35:
        settings |= draw_lora(rng, family, model)
    settings["rl"]["routing_replay"] = rng.random() < (0.4 if sparse else 0.02)
    return family, model, settings, groups


def draw_forest(seed, vocab_size, first_group):
    """Episodes with continued, forked and parallel turns. Some seeds have none, and keep a tight budget."""
    rng = np.random.default_rng(seed)
    episodes = draw_episodes(rng, vocab_size, rng.choice([0, 1, 2, 3]), longest=LONGEST_PROMPT // 2)
    return samples_of(episodes, first_group)


def try_case(seed):
    """ "matched", "refused", or what went wrong."""
    family, model, settings, groups = draw(seed)
    try:
        config = make_config(model_folder(family, **model), **settings)
        actor_source(config)
    except UserError:
        return "refused"
    try:
        episodes = draw_forest(seed, model["vocab_size"], first_group=len(groups))
        # Only some seeds, since such long episodes lift a tight budget.
        if shape_of(tiny_fields(family, **model)).delta and seed % 3:
            episodes += around_a_chunk(np.random.default_rng(seed), model["vocab_size"], group=99)
        failed = [check for check in run_comparison(config, groups, episodes=episodes) if not check.passed]
    except Exception as error:
        return f"crashed or hung: {error}"
    return f"differs: {failed[0]}" if failed else "matched"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--lora-only", action="store_true", help="skip the draws without LoRA")
    args = parser.parse_args()
    torch.set_num_threads(1)
    quiet_libraries()
    outcomes = Counter()
    seeds = (seed for seed in count(args.first) if not args.lora_only or "lora_r" in draw(seed)[2])
    for seed in islice(seeds, args.count):
        outcome = try_case(seed)
        fine = outcome in ("matched", "refused")
        outcomes[outcome if fine else "failed"] += 1
        print(f"seed {seed}: {outcome}", *([] if fine else [draw(seed)]), sep="\n", flush=True)
    print(", ".join(f"{outcomes[name]} {name}" for name in ("matched", "refused", "failed")))
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
