"""Rollout on devices of its own, against plain transformers, and with samplers that die or hang."""

import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.errors import RunError, Stopped
from mindspeed_rl_port.loops.launch import evaluate, train
from mindspeed_rl_port.rollout.separate import sending
from mindspeed_rl_port.rollout.separate.sampler import State
from mindspeed_rl_port.rollout.turns import Request
from mindspeed_rl_port.run import sampling
from simulator.cluster import SimulatedCluster
from tests.oracles.plain_algorithms import replay_on_policy
from tests.support.faulty_workers import Faulty
from tests.support.paths import ROOT
from tests.support.processes import isolated
from tests.support.recorded_run import LAYOUTS, Recording, record, write_rows
from tests.support.resumable import iterations, run
from tests.support.sampling import large_update, plain_policy
from tests.support.separate import (
    FaultySampler,
    RationedSampler,
    assert_each_prompt_trained_once,
    separate_config,
    started_processes,
)
from tests.support.simulated import KINDS
from tests.support.tiny import TIMEOUT_S, Probe, actor_source, make_config, model_folder

slow = pytest.mark.slow
CONTEXT = np.arange(20, 29)


class SmallBuckets(Probe):
    def __init__(self, *args):
        sending.SENT_BUCKET_BYTES = 10_000  # a tiny model then takes many
        super().__init__(*args)


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """The samplers decode only as far as they are allowed, so that no test depends on their speed."""
    monkeypatch.setattr(sampling, "SamplerWorker", RationedSampler)
    (tmp_path / "taken").touch()

    def allow(steps):
        (tmp_path / "allowed").write_text("." * steps)

    def start(samplers):
        allow(0)
        rl = {"init_kl_coef": 0, "rollout_resource": {"num_npus": samplers}}
        config = make_config(model_folder("qwen2"), run={"save": str(tmp_path)}, rl=rl)
        sources, stopping = {"actor": actor_source(config)}, SimpleNamespace(signal=None)
        job = SimpleNamespace(config=config, sources=sources, stop_ids=[], note=print, stopping=stopping)
        actor = start_roles(config, sources, cluster, SmallBuckets)["actor"]
        return actor, rollouts.enter_context(sampling.open_rollout(job, cluster, actor, 0)), allow

    with ForkedCluster(TIMEOUT_S) as cluster, ExitStack() as rollouts:
        yield start


def step_until(rollout, is_done, in_background=False):
    turns, deadline = {}, time.monotonic() + TIMEOUT_S
    while not is_done():
        assert time.monotonic() < deadline
        turns |= rollout.step(in_background)
    return turns


def assert_exact(turn, plain):
    """Each log-prob is that of plain transformers, with the weights of its own version."""
    places = range(len(turn.ids))
    by_version = np.stack([policy(turn.context, turn.ids).numpy() for policy in plain])
    np.testing.assert_allclose(turn.log_probs, by_version[turn.versions, places, turn.ids], atol=1e-4)


def test_a_response_outlives_an_update_and_its_only_sampler(opened):
    actor, rollout, allow = opened(1)
    plain, (sampler,) = [plain_policy(actor)], rollout._samplers
    ticket = rollout.submit(Request(CONTEXT, 1, episode=0))
    allow(5)
    step_until(rollout, lambda: len(rollout.so_far(ticket).ids) == 5)
    kept = rollout.so_far(ticket).ids.tolist()
    sampler._group._processes[0].kill()
    large_update(actor)
    plain.append(plain_policy(actor))
    # The actor's weights are those of the next version, so the new sampler must wait for the load.
    step_until(rollout, lambda: sampler.state is State.EMPTY, in_background=True)
    allow(100)
    assert not rollout.step(in_background=True) and sampler.state is State.EMPTY
    rollout.load(actor.weights(), 1)
    turn = step_until(rollout, lambda: not rollout.unfinished)[ticket]

    assert turn.ids[:5].tolist() == kept and turn.versions.tolist() == [0] * 5 + [1] * 11
    assert_exact(turn, plain)
    metrics = rollout.pop_metrics()
    assert metrics["rollout/sampler_restarts"] == 1 and 0 < metrics["idle/sampler"] < 1
    assert metrics["rollout/recomputed_tokens"] == len(CONTEXT) + 5


def test_samplers_keep_their_episodes_and_decode_between_steps(tmp_path, opened):
    actor, rollout, allow = opened(2)
    tickets = [rollout.submit(Request(CONTEXT + n // 2, n, episode=n)) for n in range(4)]
    rollout.step()
    assert [rollout._ranks[ticket] for ticket in tickets] == [0, 0, 1, 1]
    rollout.drop(0)
    rollout.drop(1)
    later_turn = rollout.submit(Request(np.append(CONTEXT + 1, 5), 4, episode=2))
    newcomer = rollout.submit(Request(CONTEXT + 9, 5, episode=4))
    rollout.step()
    assert (rollout._ranks[later_turn], rollout._ranks[newcomer]) == (1, 0)
    rollout.cancel()

    long, short = (rollout.submit(Request(CONTEXT, most, max_tokens=most, episode=5)) for most in (16, 4))
    plain, deadline = [plain_policy(actor)], time.monotonic() + TIMEOUT_S
    rollout.load(actor.weights(), 0)  # which also hands the requests out
    allow(9)
    while (tmp_path / "taken").stat().st_size < 9:  # with no step
        assert time.monotonic() < deadline
        time.sleep(0.01)
    large_update(actor)
    rollout.load(actor.weights(), 1)
    with rollout.set_aside():
        assert not rollout.unfinished
    assert [rollout.so_far(ticket).finish_reason for ticket in (long, short)] == ["paused", "length"]
    allow(100)
    turns = step_until(rollout, lambda: not rollout.unfinished)
    assert turns[long].versions.tolist() == [0] * 9 + [1] * 7 and turns[short].versions.tolist() == [0] * 4
    for turn in turns.values():
        assert_exact(turn, [*plain, plain_policy(actor)])


@pytest.mark.parametrize(
    "layout", [{"tp": 2}, *(pytest.param(sizes, marks=slow) for sizes in LAYOUTS.values())], ids=str
)
def test_a_stale_run_matches_a_replay_from_its_log(tmp_path, layout):
    config = separate_config(tmp_path, samplers=3, **layout)
    replay_on_policy(config, record(config))
    assert max(assert_each_prompt_trained_once(config)) > 0


def test_without_staleness_the_tokens_are_those_of_shared_devices(tmp_path):
    held_out = write_rows(tmp_path / "valid.jsonl", [{"question": "why?", "answer": "1"}])
    keys, sampled = {"train_iters": 2, "valid_data_path": held_out}, []
    for samplers in (0, 2):
        run(separate_config(tmp_path / str(samplers), samplers, keys, {"max_staleness": 0}))
        recording = Recording(tmp_path / str(samplers))
        rows = [row for iteration in (1, 2) for row in recording.rollouts(iteration)]
        sampled.append([(row["response_ids"], row["versions"]) for row in rows])
        sampled.append(recording.metrics[2]["eval/score"])
        assert 0 < recording.metrics[2]["idle/sampler"] < 1
    assert sampled[:2] == sampled[2:]

    with ForkedCluster(TIMEOUT_S) as cluster:
        scores = evaluate(separate_config(tmp_path / "scored", 1, keys), cluster)
    assert scores["eval/score"] == recording.metrics[0]["eval/score"]
    assert started_processes(tmp_path / "scored/run/logs/sampler_0_rank_0.log")


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SamplerWorker", FaultySampler)
    (tmp_path / "pid").write_text(str(os.getpid()))

    def with_faults(*orders, **keys):
        for order in orders:
            (tmp_path / order).touch()
        return separate_config(tmp_path, **keys)

    yield with_faults
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("orders", "samplers", "causes"),
    [
        (
            ["die starting", "die connecting", "die receiving", "raise decoding"],
            1,
            ["SIGKILL", "off the bus"],
        ),
        pytest.param(["die decoding", "die receiving"], 2, ["SIGKILL"], marks=slow),
        pytest.param(["freeze receiving"], 2, ["The weights did not reach it"], marks=slow),
        pytest.param(["freeze decoding"], 1, ["did not finish `exchange`"], marks=slow),
        pytest.param(["hang decoding"], 1, ["It drew no token for 20 s"], marks=slow),
    ],
    ids=str,
)
def test_a_lost_sampler_is_restarted_and_the_trainer_is_not(
    tmp_path, capsys, faulty, orders, samplers, causes
):
    dies = orders[0].startswith("die")
    config = faulty(*orders, samplers=samplers, run={} if dies else {"hang_timeout_minutes": 1 / 3})
    recording = record(config)
    said = capsys.readouterr().out
    assert all(cause in said for cause in causes) and said.count("Restarting that sampler") == len(orders)
    assert sum(row["rollout/sampler_restarts"] for row in recording.metrics.values()) == len(orders)
    assert len(started_processes(tmp_path / "run/logs/rank_0.log")) == 1
    assert_each_prompt_trained_once(config)
    replay_on_policy(config, recording)


def test_a_sampler_that_always_dies_ends_the_run(tmp_path, faulty):
    with pytest.raises(RunError, match=r"(?s)Sampler 0 is lost.*no response in 1 restart.*max_restarts"):
        run(faulty("die connecting always", samplers=1, run={"max_restarts": 1}))
    assert len(started_processes(tmp_path / "run/logs/sampler_0_rank_0.log")) == 2
    assert len(started_processes(tmp_path / "run/logs/rank_0.log")) == 1


@slow
def test_a_sampler_that_cannot_be_replaced_costs_no_trained_iteration(tmp_path, faulty):
    with pytest.raises(RunError, match="Sampler 0 is lost"):
        run(faulty("die receiving", samplers=1, run={"max_restarts": 0}))
    assert iterations(tmp_path / "run") == [1]
    config = faulty(samplers=1)
    run(config)
    assert_each_prompt_trained_once(config)


@slow
@pytest.mark.parametrize(("moment", "saved"), [("starting", []), ("decoding", []), ("receiving", [1])])
def test_a_signal_stops_a_run_whose_sampler_is_frozen(tmp_path, faulty, moment, saved):
    config = faulty(f"signal {moment}", samplers=1)
    with pytest.raises(Stopped):
        run(config)
    assert saved == (iterations(tmp_path / "run") if (tmp_path / "run/checkpoints").exists() else [])
    run(config)
    assert_each_prompt_trained_once(config)


@slow
def test_a_trainers_death_restarts_the_run(tmp_path, faulty):
    config = faulty("die-3", run={"save_interval": 1})
    run(config, Faulty)
    assert_each_prompt_trained_once(config)
    for log in ("rank_0", "sampler_0_rank_0", "sampler_1_rank_0"):
        assert len(started_processes(Path(config.run.save, "logs", f"{log}.log"))) == 2


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_built_in_sampler_takes_its_weights_on_a_simulated_accelerator(tmp_path, kind):
    sections = {"generate_config": {"backend": "builtin"}}
    config = separate_config(tmp_path, run={"device": kind, "train_iters": 3}, sections=sections)
    with SimulatedCluster(kind, TIMEOUT_S) as cluster:
        train(config, cluster)
    assert_each_prompt_trained_once(config)
    assert not any(row["rollout/sampler_restarts"] for row in Recording(tmp_path).metrics.values())


BETWEEN_NODES = """
import psutil, torch
from mindspeed_rl_port.rollout.separate.link import Link, abandon

trainer = Link(60)
sampler = Link(60, trainer.address)
trainer.announce([("w", torch.zeros(2, 3, dtype=torch.bfloat16))])
trainer.announce([])
assert list(sampler.buckets()) == [[("w", (2, 3), torch.bfloat16)]] and not trainer.is_abandoned
abandon(trainer.address)
trainer.store.wait(["abandoned"])
assert trainer.is_abandoned
listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
assert listening == [trainer.address], listening
"""


@slow
def test_between_nodes_a_link_listens_on_its_nodes_address_alone():
    variables = os.environ | {"VLLM_HOST_IP": "127.0.0.2", "PYTHONPATH": str(ROOT)}
    subprocess.run([*isolated(), sys.executable, "-c", BETWEEN_NODES], env=variables, check=True)
