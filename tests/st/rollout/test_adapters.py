"""LoRA in the built-in sampler: against PEFT, what a sync sends, and updates that merging would lose."""

import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.devices import matmul
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.rollout.handle import complete
from mindspeed_rl_port.rollout.separate.sampler import State
from mindspeed_rl_port.rollout.turns import Request
from mindspeed_rl_port.run.sampling import open_rollout
from simulator.cluster import SimulatedCluster
from tests.oracles.plain_algorithms import distribution, language_model
from tests.oracles.with_peft import add_adapters
from tests.support.sampling import large_update, loaded, ragged_requests
from tests.support.small_update import assert_the_sampler_follows_a_small_update
from tests.support.tiny import TIMEOUT_S, Probe, actor_source, make_config, model_folder, running_actor

slow = pytest.mark.slow
ALL = {"lora_target_modules": ["all-linear"]}


class CountingBases(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        self.bases, engine = 0, self.engines["actor"]
        engine.weights = partial(self._counted, engine.weights)

    def _counted(self, stream, *args):
        self.bases += 1
        return stream(*args)

    def bases_sent(self):
        return self.bases

    def bytes_of_sleeping_sampler(self):
        model = self.sampler._model
        return sum(t.untyped_storage().nbytes() for t in (*model._base(), *model._adapters.tensors))


def assert_follows_peft(actor, rollout, bases=1):
    """Two updates move A as well as B."""
    for _ in range(2):
        large_update(actor)
        rollout.load(actor.weights(), actor.steps)
        turns = complete(rollout, ragged_requests(12)[:8])
    base, adapted = (language_model(actor.settings.load) for _ in range(2))
    add_adapters(adapted, actor.settings.lora, actor.group.call_all("weights", "actor")[0])
    with torch.no_grad():
        theirs, without = (
            torch.cat([distribution(model, t.context.tolist(), t.ids.tolist(), 0.7)[0] for t in turns])
            for model in (adapted, base)
        )
    np.testing.assert_allclose(np.concatenate([turn.log_probs for turn in turns]), theirs, atol=1e-4)
    assert (theirs - without).abs().mean() > 0.05
    assert set(actor.group.call_all("bases_sent")) == {bases}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", {"lora_target_modules": ["q_proj", "v_proj", "linear_fc1"], "lora_r": 3}),
        ("deepseek_v3", ALL),
        *(pytest.param(family, ALL, marks=slow) for family in ("glm4_moe", "glm4_moe_lite", "kimi_k2")),
        pytest.param("gpt_oss", ALL, marks=slow),
        pytest.param("qwen3_moe", ALL | {"tp": 2, "sp": True}, marks=slow),
        pytest.param("qwen3_moe", {"lora_target_modules": ["up_proj"], "dp": 2, "ep": 2}, marks=slow),
    ],
)
def test_log_probs_are_pefts_and_the_base_is_sent_once(family, keys):
    with running_actor(make_config(model_folder(family), **keys), CountingBases) as actor:
        assert_follows_peft(actor, loaded(actor))


@slow
def test_separate_samplers_get_the_base_once_and_a_restarted_one_gets_it_again():
    rl = {"init_kl_coef": 0, "rollout_resource": {"num_npus": 2}}
    config = make_config(model_folder("deepseek_v3"), rl=rl, dp=2, ep=2, **ALL)
    sources, stopping = {"actor": actor_source(config)}, SimpleNamespace(signal=None)
    job = SimpleNamespace(config=config, sources=sources, stop_ids=[], note=print, stopping=stopping)
    with ForkedCluster(TIMEOUT_S) as cluster:
        actor = start_roles(config, sources, cluster, CountingBases)["actor"]
        with open_rollout(job, cluster, actor, 0) as rollout:
            assert_follows_peft(actor, rollout)
            lost, deadline = rollout._samplers[1], time.monotonic() + TIMEOUT_S
            lost._group._processes[0].kill()
            rollout.submit(Request(np.arange(3, 9), 0))
            rollout.submit(Request(np.arange(9, 15), 0))
            while lost.state is not State.EMPTY:
                assert time.monotonic() < deadline
                rollout.step(in_background=True)
            rollout.cancel()
            assert_follows_peft(actor, rollout, bases=2)
            assert rollout.pop_metrics()["rollout/sampler_restarts"] == 1


@slow
def test_on_a_simulated_accelerator_the_base_waits_on_the_host():
    sections = {
        "generate_config": {"backend": "builtin", "sampling_config": {"max_tokens": 8, "temperature": 0.7}}
    }
    folder = model_folder("deepseek_v3", tie_word_embeddings=True)
    config = make_config(folder, run={"device": "cuda"}, sections=sections, **ALL)
    with SimulatedCluster("cuda", TIMEOUT_S) as cluster:
        actor = start_roles(config, {"actor": actor_source(config)}, cluster, CountingBases)["actor"]
        assert_follows_peft(actor, loaded(actor))
        large_update(actor)
        assert actor.group.call_all("bytes_of_sleeping_sampler") == [0]


class WithoutBf16Arithmetic(Probe):
    """On such a CPU the sampler's activations are in fp32."""

    def __init__(self, *args):
        matmul.cpu_multiplies_bf16 = lambda: False
        super().__init__(*args)


@pytest.mark.parametrize("worker", [Probe, pytest.param(WithoutBf16Arithmetic, marks=slow)])
def test_in_bf16_the_sampler_follows_an_update_that_would_move_no_merged_weight(tmp_path, worker):
    assert_the_sampler_follows_a_small_update(tmp_path, worker)
