"""Checks that vLLM and its stand-in must both pass, on the actor's devices and on their own."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoTokenizer

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.rollout.handle import complete
from mindspeed_rl_port.rollout.separate import sending
from mindspeed_rl_port.rollout.turns import Request, Turn
from mindspeed_rl_port.run.sampling import open_rollout
from simulator.cluster import SimulatedCluster
from tests.oracles.plain_algorithms import replay_on_policy
from tests.support import tiny
from tests.support.recorded_run import record, run_config
from tests.support.sampling import large_update, model_holding
from tests.support.stopping import length_at_first_stop

LONGEST = 100


class SmallBuckets(tiny.Probe):
    def __init__(self, *args):
        sending.SENT_BUCKET_BYTES = 20_000  # a tiny model then takes many
        super().__init__(*args)


def vllm_config(folder, device="cpu", separate=0, generate=None, **actor):
    """At temperature 0.5, dividing the final norm's weight rounds nothing in any dtype."""
    sampling = {"max_tokens": LONGEST, "temperature": 0.5}
    return tiny.make_config(
        folder,
        run={"device": device},
        rl={"init_kl_coef": 0} | ({"rollout_resource": {"num_npus": separate}} if separate else {}),
        sections={"generate_config": {"backend": "vllm", "sampling_config": sampling, **(generate or {})}},
        **actor,
    )


@contextmanager
def opened(config, worker=SmallBuckets):
    sources, kind = {"actor": tiny.actor_source(config)}, config.run.device
    job = SimpleNamespace(config=config, sources=sources, stop_ids=[], note=print)
    job.stopping = SimpleNamespace(signal=None)
    with (
        ForkedCluster(tiny.TIMEOUT_S) if kind == "cpu" else SimulatedCluster(kind, tiny.TIMEOUT_S) as cluster
    ):
        actor = start_roles(config, sources, cluster, worker)["actor"]
        with open_rollout(job, cluster, actor, 0) as rollout:
            yield actor, rollout


def plain_log_probs(actor, config):
    """transformers in fp32, on the actor's tensors as the sampler's dtype rounds them, and W + scale B A."""

    def rounded(name, values):
        kept = name.endswith("e_score_correction_bias")
        return (
            torch.as_tensor(values)
            .to(torch.float32 if kept else getattr(torch, config.generate.dtype))
            .float()
        )

    if config.actor.has_adapters:
        source, lora = tiny.actor_source(config), config.actor.lora
        weights = {
            name: rounded(name, source.reader()(name, (slice(None),))).clone() for name in source.shapes
        }
        factors = {name: rounded(name, x) for name, x in actor.group.call_all("adapters", "actor")[0].items()}
        for name in (name for name in factors if ".lora_B." in name):
            update = factors[name] @ factors[name.replace(".lora_B.", ".lora_A.")]
            weights[name.replace(".lora_B.", ".")] += lora.lora_alpha / lora.lora_r * update
    else:
        weights = {name: rounded(name, x) for name, x in actor.group.call_all("weights", "actor")[0].items()}
    model = model_holding(weights, actor.architecture)

    @torch.no_grad()
    def log_probs(turn):
        logits = model(torch.tensor([[*turn.context, *turn.ids[:-1]]])).logits[0, len(turn.context) - 1 :]
        return (logits / 0.5).log_softmax(1)[range(len(turn.ids)), turn.ids].numpy()

    return log_probs


def assert_responses_go_on_exactly(actor, rollout, config):
    """Through two updates, which move both factors of an adapter. Contexts are long enough to be cached."""
    contexts = [np.arange(3, 60), np.arange(20, 25)]
    requests = [Request(contexts[seed % 2], seed, episode=seed) for seed in range(4)]
    tickets, plain, turns = list(map(rollout.submit, requests)), [plain_log_probs(actor, config)], {}
    rollout.withdraw(rollout.submit(Request(contexts[0], 9)))
    for version in (1, 2):
        deadline = time.monotonic() + tiny.TIMEOUT_S
        turns |= rollout.step()
        while rollout.is_separate and not turns and version - 1 not in rollout.so_far(tickets[0]).versions:
            assert time.monotonic() < deadline
            turns |= rollout.step()
        rollout.pause()
        large_update(actor)
        plain.append(plain_log_probs(actor, config))
        rollout.load(actor.weights(), version)
    tickets.append(rollout.submit(requests[0]))  # its context was cached under the first weights
    while rollout.unfinished:
        turns |= rollout.step()
    rollout.cancel()

    assert turns.keys() == set(tickets) and {(len(t.ids), t.finish_reason) for t in turns.values()} == {
        (LONGEST, "length")
    }
    worst = 0
    for turn in turns.values():
        by_version = np.stack([policy(turn) for policy in plain])
        worst = max(worst, np.abs(turn.log_probs - by_version[turn.versions, range(LONGEST)]).max())
        assert (np.abs(np.diff(by_version, axis=0)).mean(axis=1) > 0.01).all(), "the versions are alike"
    print(f"worst log-prob error {worst:.1e}")
    assert worst < 1e-4
    assert any(len(set(turn.versions)) > 1 for turn in turns.values())
    assert not rollout.pop_metrics().get("rollout/sampler_restarts")
    return turns[tickets[-1]], requests[0]


def assert_a_stop_string_ends_it_early(actor, rollout, whole, request):
    """`whole` is the answer to `request` under the present weights."""
    tokenizer, ids = AutoTokenizer.from_pretrained(actor.settings.load), whole.ids.tolist()
    stop = (tokenizer.decode(ids[30:34]),)
    (turn,) = complete(rollout, [Request(request.context, request.seed, stop=stop)])
    assert (turn.ids.tolist(), turn.finish_reason) == (
        ids[: length_at_first_stop(tokenizer, ids, stop)],
        "stop",
    )


def assert_going_on_draws_new_numbers(rollout, whole, request):
    """With its first numbers again, it would equal a new response to the same tokens from the same seed."""
    begun = Turn(whole.context, whole.ids[:8], whole.log_probs[:8], whole.versions[:8], "paused")
    (afresh,) = complete(
        rollout, [Request(np.append(request.context, begun.ids), request.seed, max_tokens=24)]
    )
    ticket, turns = rollout.submit(Request(request.context, request.seed, max_tokens=32), begun), {}
    while rollout.unfinished:
        turns |= rollout.step()
    assert len(turns[ticket].ids) == 32 and turns[ticket].ids[8:].tolist() != afresh.ids.tolist()


def assert_a_stale_run_replays(folder, sizes=None, device="cpu", separate=0, **actor):
    """The replay checks each logged log-prob against its logged version, and every gradient."""
    pool = {"rollout_resource": {"num_npus": separate}} if separate else {}
    sampling = {"max_tokens": 100, "temperature": 0.7}
    config = run_config(
        folder,
        "ray_grpo",
        model=tiny.model_folder("llama", eos_token_id=[2, 3], **(sizes or {})),
        run={"train_iters": 3, "global_batch_size": 2, "device": device},
        rl={"max_staleness": 2, "groups_in_flight": 6, **pool},
        sections={"generate_config": {"backend": "vllm", "sampling_config": sampling}},
        **actor,
    )
    run = record(config)
    rows = [row for batch in replay_on_policy(config, run).values() for row in batch]
    spanning, worst = (
        sum(len(set(row["versions"])) > 1 for row in rows),
        max(row["sampler_error"] for row in rows),
    )
    print(f"{spanning} of {len(rows)} responses span versions, and the worst error is {worst:.1e}")
    assert any(row["lag"].any() for row in rows)
    assert spanning or separate  # a separate sampler may well finish while the actor trains
    assert not any(row.get("rollout/sampler_restarts") for row in run.metrics.values())
