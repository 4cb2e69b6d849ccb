"""The simulator's tiny models, which tests import from here, and their comparison with transformers."""

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.verify.compare import compare, ragged_batch
from simulator.tiny import (  # noqa: F401
    FAMILIES,
    TIMEOUT_S,
    VOCAB,
    Probe,
    actor_source,
    layout,
    make_config,
    model_folder,
    running_actor,
    tiny_fields,
)

GROUPS = ((7, (5, 1, 9)), (1, (3, 4)), (12, (2,)), (3, (11, 6, 1, 2)), (2, (1, 1)))


def run_comparison(config, groups=GROUPS, worker=Probe, highest_id=None, episodes=(), **options):
    source = actor_source(config)
    samples = [*ragged_batch(groups, highest_id or source.config.vocab_size), *episodes]
    with ForkedCluster(TIMEOUT_S) as cluster:
        return compare(config, source, samples, cluster, worker, **options)


def assert_matches(folder, groups=GROUPS, updates=2, worker=Probe, highest_id=None, episodes=(), **settings):
    """Log-probs, loss, every gradient, the update and the sampler agree with transformers to 1e-4."""
    config = make_config(folder, **settings)
    checks = run_comparison(config, groups, worker, highest_id, episodes, updates=updates)
    print(f"worst error {max(check.error for check in checks):.1e}")
    assert {check.tolerance for check in checks} == {1e-4}
    assert not [check for check in checks if not check.passed]


def lora_targets(family, number):
    """In turn: an A for each module, one for each fused layer, and some parts of fused layers."""
    is_latent = "kv_lora_rank" in FAMILIES[family]
    fused, parts = (
        ("linear_kv_up_proj", "kv_a_proj_with_mqa") if is_latent else ("linear_qkv", "q_proj,v_proj")
    )
    up = "gate_up_proj" if family == "gpt_oss" else "up_proj"
    return ["all-linear", f"{fused},linear_proj,linear_fc1,linear_fc2", f"{parts},{up}"][number % 3]
