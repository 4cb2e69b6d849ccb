"""Layouts that hold every pair of settings. `python -m tests.support.layout_cases` writes their table."""

from itertools import combinations, product

from mindspeed_rl_port.families import shape_of
from tests.support.paths import ROOT
from tests.support.tiny import FAMILIES, tiny_fields

MOST_RANKS = 8
TABLE = ROOT / "docs" / "features" / "support.md"
SHAPES = {family: shape_of(tiny_fields(family)) for family in FAMILIES}
PARALLEL = {
    "dp": ("-", "DP2"),
    "tp": ("-", "TP2"),
    "sp": ("-", "SP"),
    "pp": ("-", "PP2"),
    "vpp": ("-", "VPP"),
    "cp": ("-", "CP2", "CP3", "CP4"),
    "algo": ("-", "ring", "ulysses", "hybrid"),
    "ep": ("-", "EP2"),
    "family": tuple(FAMILIES),
}
INDEPENDENT = {
    "rows": ("padded", "packed"),
    "share": ("-", "shared"),
    "batching": ("-", "dynamic"),
    "recompute": ("-", "selective", "uniform", "block"),
    "optimizer": ("-", "distributed", "overlapped"),
}
FACTORS = PARALLEL | INDEPENDENT

_CASES = """
-   -   -  PP2 -   -   -       -   qwen3       packed -      dynamic selective -
-   -   -  PP2 -   CP3 ulysses -   deepseek_v3 padded -      dynamic block     overlapped
-   -   -  PP2 -   CP4 hybrid  -   llama       padded -      dynamic selective distributed
-   -   -  PP2 -   CP4 ring    -   llama       padded -      dynamic block     -
-   -   -  PP2 VPP CP2 ring    -   qwen3       padded shared dynamic -         overlapped
-   -   -  PP2 VPP CP3 ulysses -   qwen3       padded -      -       selective distributed
-   -   -  PP2 VPP CP3 ulysses -   qwen3_moe   padded shared dynamic -         -
-   -   -  PP2 VPP CP4 hybrid  -   qwen2       packed -      dynamic selective distributed
-   -   -  PP2 VPP CP4 hybrid  EP2 deepseek_v3 packed shared -       -         distributed
-   TP2 -  -   -   CP2 ulysses -   qwen2       packed -      dynamic -         distributed
-   TP2 -  PP2 -   CP2 ring    -   llama       padded -      dynamic uniform   distributed
-   TP2 SP -   -   CP2 ulysses -   qwen2       padded shared dynamic uniform   -
-   TP2 SP -   -   CP3 ulysses -   llama       packed -      dynamic -         overlapped
-   TP2 SP -   -   CP4 hybrid  -   qwen3       padded -      -       uniform   -
-   TP2 SP PP2 VPP CP2 ring    -   deepseek_v3 padded -      dynamic block     -
DP2 -   -  -   -   CP3 ring    -   qwen2       padded -      dynamic selective overlapped
DP2 -   -  -   -   CP3 ulysses EP2 deepseek_v3 packed shared -       uniform   -
DP2 -   -  -   -   CP4 hybrid  EP2 qwen3_moe   packed shared -       block     overlapped
DP2 -   -  -   -   CP4 ulysses -   qwen3       padded shared -       block     distributed
DP2 -   -  PP2 -   -   -       EP2 deepseek_v3 padded shared -       selective -
DP2 -   -  PP2 VPP -   -       -   llama       packed shared -       -         -
DP2 TP2 -  -   -   -   -       -   qwen2       padded shared -       block     distributed
DP2 TP2 SP -   -   CP2 ring    EP2 qwen3_moe   packed shared -       selective distributed
DP2 TP2 SP PP2 VPP -   -       EP2 qwen3_moe   padded -      dynamic uniform   overlapped
"""


def size(level):
    return 1 if level == "-" else int(level[-1])


def is_possible(case):
    dp, tp, pp, cp, ep = (size(case[factor]) for factor in ("dp", "tp", "pp", "cp", "ep"))
    shape = SHAPES[case["family"]]
    return (
        dp * tp * pp * cp <= MOST_RANKS
        and (case["sp"] == "-" or tp > 1)
        and (case["vpp"] == "-" or pp > 1)
        and (case["algo"] == "-") == (cp == 1)
        and (case["algo"] != "hybrid" or cp == 4)
        and (ep == 1 or (shape.experts and dp * cp % ep == 0))
        and (not shape.needs_sequence_parallel or tp == 1 or case["sp"] == "SP")
    )


def pairs(case):
    return set(combinations(case.items(), 2))


def with_other_families(cases):
    """A family that no case names borrows the others' layouts, until it has met every setting."""
    others = FAMILIES.keys() - {case["family"] for case in cases}
    borrowed = [case | {"family": family} for family in sorted(others) for case in cases]
    left = list(filter(is_possible, borrowed))
    while left:
        held = set().union(*map(pairs, cases))
        left = sorted((case for case in left if pairs(case) - held), key=lambda c: len(pairs(c) - held))
        cases = cases + left[-1:]
    return cases


_LISTED = [dict(zip(FACTORS, row.split(), strict=True)) for row in _CASES.strip().splitlines()]
CASES = with_other_families(_LISTED)
# The default suite has the first of the layouts that a family borrows, unless a relative has the same layers.
_RELATIVES = ("kimi_k2", "glm4_moe_lite", "qwen3_next")
_FIRST = [next(c for c in CASES if c["family"] == family) for family in FAMILIES if family not in _RELATIVES]
QUICK = [case for case in CASES if case in _LISTED or case in _FIRST]


def possible_pairs():
    layouts = (dict(zip(PARALLEL, levels, strict=True)) for levels in product(*PARALLEL.values()))
    found = set().union(*(pairs(case) for case in layouts if is_possible(case)))
    for first, second in combinations(FACTORS, 2):
        if second in INDEPENDENT:
            found |= {((first, a), (second, b)) for a, b in product(FACTORS[first], FACTORS[second])}
    return found


def settings(case):
    """Arguments of tests.support.tiny.make_config, for a model of four layers."""
    keys = {factor: size(case[factor]) for factor in ("dp", "tp", "pp", "cp", "ep")}
    if case["recompute"] == "selective":
        keys["recompute_granularity"] = "selective"
    elif case["recompute"] != "-":
        keys |= {
            "recompute_granularity": "full",
            "recompute_method": case["recompute"],
            "recompute_num_layers": 1 if case["recompute"] == "block" else 2,
        }
    return keys | {
        "sp": case["sp"] == "SP",
        "algo": "ring" if case["algo"] == "-" else case["algo"],
        "num_layers_per_virtual_pipeline_stage": 1 if case["vpp"] == "VPP" else None,
        "micro_batch_size": 3,
        "use_distributed_optimizer": case["optimizer"] != "-",
        "overlap_grad_reduce": case["optimizer"] == "overlapped",
        "overlap_param_gather": case["optimizer"] == "overlapped",
        "ddp_bucket_size": 4000,
        "rl": {
            "max_prompt_length": 13,
            "use_remove_padding": case["rows"] == "packed",
            "share_prompt": case["share"] == "shared",
            "use_dynamic_bsz": case["batching"] == "dynamic",
            "max_packing_token_size": 30,
        },
    }


def support_page():
    levels = [(factor, level) for factor in FACTORS for level in FACTORS[factor] if level != "-"]
    columns = [(factor, level) for factor, level in levels if factor in PARALLEL and factor != "family"]
    columns += [(factor, level) for factor, level in levels if factor in INDEPENDENT]

    def cell(*settings):
        return str(sum(all(case[factor] == level for factor, level in settings) for case in CASES) or "")

    rows = [["", *(level for _, level in columns)], ["-"] * (len(columns) + 1)]
    rows += [[f"**{row[1]}**", *(cell(row, column) for column in columns)] for row in levels]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"""# Tested layouts

<!-- Written by `python -m tests.support.layout_cases`. -->

To check your own layout, compare it with transformers on a tiny model. That needs no accelerator:

```sh
msrl verify --config-name grpo_qwen25_32b_A3 --tiny
```

## What the tests cover

The tests run {len(CASES)} layouts on up to {MOST_RANKS} CPU ranks in fp32.
`make test` has {len(QUICK)} of them, and `make test-slow` the others. Each requires
[`verify`](../verify.md)'s checks to agree with transformers to 1e-4. Between them they hold every
possible pair of these settings, on or off. A cell counts the layouts with both. It is empty where the
two exclude each other, and for hybrid below CP4, which is ring or Ulysses.

{table}

Every batch holds single turns, and episodes whose turns continue, fork and run side by side.
`shared` is [shared prefixes](shared_prompt.md) and `dynamic` a [token budget](remove_padding.md).
`selective`, `uniform` and `block` are kinds of [recompute](pipeline.md). `overlapped` is the
`distributed` optimizer with overlapped reduction and gather.
"""


if __name__ == "__main__":
    TABLE.write_text(support_page())
