"""The vLLM back end, on the stand-in in simulator/site."""

import json
import shutil
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.commands import eplb
from mindspeed_rl_port.devices import vllm_platform
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.handle import Rollout, complete
from mindspeed_rl_port.rollout.turns import Request
from mindspeed_rl_port.verify.reference import Reference
from mindspeed_rl_port.weights import stream
from simulator.cluster import SimulatedCluster
from tests.support.paths import FIXTURES
from tests.support.sampling import OnStandIn, large_update, loaded
from tests.support.tiny import TIMEOUT_S, actor_source, make_config, model_folder

EXPERT_MAP = FIXTURES / "expert_map.json"
PROMPT = np.arange(3, 35, dtype=np.int32)
OFFLOAD = {f"offload_train_{part}": True for part in ("param", "grad", "optimizer")}
TP, EP = "infer_tensor_parallel_size", "infer_expert_parallel_size"


class BalancingByLoad(OnStandIn):
    """Asks vllm-ascend for what the rules refuse."""

    def __init__(self, *args):
        options = vllm_platform.vllm_options
        dynamic = {"enable_eplb": True, "eplb_config": {"step_interval": 4}}
        vllm_platform.vllm_options = lambda *given: options(*given) | dynamic
        super().__init__(*args)


@contextmanager
def started(folder, rollout=(), sampling=(), device="cpu", worker=OnStandIn, **layout):
    settings = {"backend": "vllm", "sampling_config": {"max_tokens": 4, **dict(sampling)}, **dict(rollout)}
    config = make_config(folder, run={"device": device}, sections={"generate_config": settings}, **layout)
    source = actor_source(config)
    with ForkedCluster(TIMEOUT_S) if device == "cpu" else SimulatedCluster(device, TIMEOUT_S) as cluster:
        yield start_roles(config, {"actor": source}, cluster, worker)["actor"], config, source


def with_variables(tmp_path, **variables):
    (tmp_path / "env.yaml").write_text(json.dumps({"env_vars": variables}))
    return {"runtime_env_path": str(tmp_path / "env.yaml")}


def assert_samples_from_actor(actor, seeds=(1, 2**64 - 1, 3)):
    completions = complete(Rollout(actor.group, []), [Request(PROMPT, seed) for seed in seeds])
    trainers = actor.infer([Sample(0, PROMPT, completion.ids) for completion in completions])
    for completion, expected in zip(completions, trainers, strict=True):
        np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)
    return completions


@pytest.mark.parametrize(
    ("family", "training", "rollout"),
    [
        ("qwen2", {"dp": 2}, {TP: 2}),
        ("qwen2", {"tp": 2}, {}),
        ("llama", {"pp": 2}, {}),
        ("qwen3_moe", {"pp": 2, "dp": 2, "ep": 2}, {TP: 2, EP: 2}),
        ("deepseek_v3", {"dp": 2, "ep": 2}, {TP: 2}),
        *(
            pytest.param(family, {"dp": 2, "ep": 2}, {TP: 2}, marks=pytest.mark.slow)
            for family in ("glm4_moe", "kimi_k2")
        ),
    ],
    ids=["tp-up", "tp-down", "pp-to-dp", "ep-up", "ep-down", "glm", "kimi"],
)
def test_every_engine_gets_identical_weights(family, training, rollout):
    folder = model_folder(family, tie_word_embeddings=family == "llama")
    with started(folder, rollout | OFFLOAD, **training) as (actor, _, source):
        actor.group.call_all("sync_sampler")
        (order, *_) = actor.group.call_all("engine_field", "weights.order")
        for of_experts in (False, True):
            alike = [name for name in order if ".layers." in name and (".experts." in name) == of_experts]
            assert alike == sorted(alike, key=lambda name: int(name.split(".")[2]))
        read = source.reader()
        for weights in actor.group.call_all("rollout_weights"):
            for name in source.shapes:
                assert np.array_equal(weights[name], read(name, (slice(None),))), name

        large_update(actor)
        trained = actor.group.call_all("weights", "actor")[0]
        assert not np.array_equal(trained["model.norm.weight"], weights["model.norm.weight"])
        trained.setdefault("lm_head.weight", trained["model.embed_tokens.weight"])
        actor.group.call_all("sync_sampler")
        for weights in actor.group.call_all("rollout_weights"):
            assert weights.keys() == trained.keys()
            assert all(np.array_equal(weights[name], trained[name]) for name in trained)
        assert_samples_from_actor(actor)


@pytest.mark.parametrize(
    ("family", "changes", "rollout"),
    [
        ("gpt_oss", {"swiglu_limit": 7.0}, {TP: 2}),
        pytest.param("gpt_oss", {"swiglu_limit": 7.0}, {EP: 2}, marks=pytest.mark.slow),
        pytest.param("mistral", {}, {}, marks=pytest.mark.slow),
    ],
    ids=["split experts", "spread experts", "mistral"],
)
def test_windows_sinks_and_transposed_experts_reach_the_engine(family, changes, rollout):
    with started(model_folder(family, **changes), rollout, dp=2) as (actor, _, _):
        actor.group.call_all("sync_sampler")
        large_update(actor)
        actor.group.call_all("sync_sampler")
        assert_samples_from_actor(actor)


def test_log_probs_follow_the_temperature_and_precede_truncation():
    with started(model_folder(), sampling={"temperature": 0.5, "top_k": 4}) as (actor, config, source):
        reference = Reference(source, config.actor, 0.5)
        requests = [Request(PROMPT, seed, greedy=seed > 2) for seed in (1, 2, 3, 4)]
        completions = complete(loaded(actor), requests)
        for completion in completions:
            (expected,) = reference.log_probs([Sample(0, PROMPT, completion.ids)])
            torch.testing.assert_close(completion.log_probs, expected, atol=1e-4, rtol=0)
        first, second, greedy, greedy_again = (completion.ids.tolist() for completion in completions)
        assert first != second and greedy == greedy_again
        (stopped,) = complete(loaded(actor, [first[1]]), [Request(PROMPT, 1)])
        assert stopped.ids.tolist() == first[: first.index(first[1]) + 1]


def test_samples_do_not_depend_on_the_engines_and_a_rank_may_have_no_requests():
    drawn = []
    for rollout, layout in (({}, {}), ({TP: 2}, {"dp": 2})):
        with started(model_folder(), rollout, **layout) as (actor, _, _):
            for seeds in ((1, 2, 3), (9,)):
                drawn.append(
                    [completion.ids.tolist() for completion in assert_samples_from_actor(actor, seeds)]
                )
    assert drawn[:2] == drawn[2:]


def test_the_prefix_cache_does_not_outlive_a_sync():
    with started(model_folder()) as (actor, _, _):
        before = assert_samples_from_actor(actor)
        assert actor.group.call_all("engine_field", "llm_engine.prefixes")[0]
        large_update(actor)
        actor.group.call_all("sync_sampler")
        after = assert_samples_from_actor(actor)
        assert abs(before[0].log_probs[0] - after[0].log_probs[0]) > 0.01
        actor.group.call_all("break_reset")
        with pytest.raises(RunError, match="enable_prefix_caching=false"):
            actor.group.call_all("sync_sampler")


def test_square_experts_survive_any_number_of_sleeps():
    with started(model_folder("qwen3_moe", moe_intermediate_size=32), OFFLOAD) as (actor, _, _):
        first = assert_samples_from_actor(actor)
        for syncs in (0, 1, 2):
            assert actor.group.call_all("engine_field", "asleep") == [{"weights", "kv_cache"}]
            for _ in range(syncs):
                actor.group.call_all("sync_sampler")
            for old, new in zip(first, assert_samples_from_actor(actor), strict=True):
                assert np.array_equal(old.ids, new.ids) and np.array_equal(old.log_probs, new.log_probs)


def test_a_deepseek_config_need_not_name_its_routing(tmp_path):
    folder = shutil.copytree(model_folder("deepseek_v3"), tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in fields.items() if key not in ("scoring_func", "topk_method")}
    (folder / "config.json").write_text(json.dumps(kept))
    with started(folder, sampling={"top_p": 0.8, "min_p": 0.05}) as (actor, _, _):
        assert_samples_from_actor(actor)


EXPERT_BYTES = 3 * 32 * 24 * 4


@pytest.mark.parametrize(
    ("device", "mode", "experts_held"),
    [("npu", None, 0), ("cuda", None, 0), ("npu", "layerwise", 4), ("cuda", "layerwise", 2)],
)
def test_a_sync_buffers_no_experts_unless_the_user_asks_for_layerwise(device, mode, experts_held, tmp_path):
    """Layerwise, a rank holds its experts of a layer on NVIDIA, and of the whole model on Ascend."""
    rl = with_variables(tmp_path, VLLM_RELOAD_MODE=mode)
    with started(model_folder("qwen3_moe"), {EP: 2}, device=device, dp=2, rl=rl) as (actor, _, _):
        assert_samples_from_actor(actor)
        peaks = actor.group.call_all("engine_field", "weights.peak_buffered_bytes")
        assert max(peaks) == experts_held * EXPERT_BYTES


@pytest.mark.parametrize("keys", [{"max_num_seqs": 512}, {"enforce_eager": False}], ids=["eager", "graphs"])
def test_hccls_buffer_is_raised_to_what_the_experts_need(tmp_path, keys):
    rollout, rl = {EP: 2, **keys}, with_variables(tmp_path, HCCL_BUFFSIZE=1)
    with started(model_folder("qwen3_moe"), rollout, device="npu", dp=2, rl=rl) as (actor, _, _):
        assert_samples_from_actor(actor)


class Rebinding(OnStandIn):
    def rebind(self, checks):
        self.llm.rebound = ["lm_head.weight"]
        if not checks:
            vllm_platform.check_addresses = lambda model: None


@pytest.mark.parametrize(
    ("eager", "checks", "error", "message"),
    [
        (False, True, RunError, "such as lm_head.weight.*enforce_eager=true"),
        pytest.param(False, False, AssertionError, "Not equal to tolerance", marks=pytest.mark.slow),
        pytest.param(True, True, None, None, marks=pytest.mark.slow),
    ],
    ids=["refused", "stale without the check", "harmless without graphs"],
)
def test_a_weight_that_moves_under_a_graph_ends_the_run(eager, checks, error, message):
    with started(model_folder(), {"enforce_eager": eager}, device="cuda", worker=Rebinding) as (actor, _, _):
        assert_samples_from_actor(actor)
        large_update(actor)
        actor.group.call_all("rebind", checks)
        with pytest.raises(error, match=message) if error else nullcontext():
            actor.group.call_all("sync_sampler")
            assert_samples_from_actor(actor)


class CountsItsSync(OnStandIn):
    def expert_bytes_received(self):
        """A bucket holds one expert, so that a layer takes several rounds."""
        received, exchange = [], dist.all_to_all_single

        def counted(output, *others):
            received.append(output.nbytes)
            exchange(output, *others)

        with (
            patch.object(dist, "all_to_all_single", counted),
            patch.object(stream, "BUCKET_BYTES", EXPERT_BYTES),
        ):
            self.sync_sampler()
        return sum(received)


@pytest.mark.parametrize(
    ("training", "rollout", "kept", "received"),
    [
        # Each stage has one layer, and each of its ranks has half of every expert.
        ({"pp": 2, "tp": 2, "sp": True}, {EP: 2}, [{0, 1}, {2, 3}] * 2, 2 * 0.5 + 2),
        pytest.param({"dp": 2, "ep": 2}, {EP: 2}, [{0, 1}, {2, 3}], 0, marks=pytest.mark.slow),
    ],
    ids=["two engines", "already in place"],
)
def test_a_rank_is_sent_only_the_experts_that_it_keeps_and_lacks(training, rollout, kept, received):
    with started(model_folder("qwen3_moe"), rollout, worker=CountsItsSync, **training) as (actor, _, source):
        assert set(actor.group.call_all("expert_bytes_received")) == {received * EXPERT_BYTES}
        orders = actor.group.call_all("engine_field", "weights.order")
        assert [
            {int(name.split(".")[5]) for name in order if ".experts." in name} for order in orders
        ] == kept
        read = source.reader()
        for weights in actor.group.call_all("rollout_weights"):
            assert all(np.array_equal(weights[name], read(name, (slice(None),))) for name in source.shapes)


def test_experts_that_move_with_their_load_get_the_wrong_weights():
    folder = model_folder("qwen3_moe")
    with started(folder, {EP: 2}, device="npu", worker=BalancingByLoad, dp=2) as (actor, _, _):
        assert_samples_from_actor(actor)
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            assert_samples_from_actor(actor)


def test_mindspeed_rls_map_places_the_experts_through_an_update():
    rollout = {EP: 2, "expert_map_path": str(EXPERT_MAP)}
    with started(model_folder("qwen3_moe"), rollout, device="npu", dp=2) as (actor, _, _):
        placement = {0: [3, 0, 1, 2, 3, 1], 1: [1, 2, 0, 0, 3, 2]}
        assert actor.group.call_all("engine_field", "weights.routing") == [placement] * 2
        assert_samples_from_actor(actor)
        large_update(actor)
        actor.group.call_all("sync_sampler")
        assert_samples_from_actor(actor)


def test_counted_tokens_are_those_of_transformers_and_make_a_map_for_the_next_run(tmp_path):
    folder, counts = model_folder("deepseek_v3", num_hidden_layers=3), tmp_path / "counts"
    counts.mkdir()
    (counts / "counts_0.json").write_text('{"0": {"0": 5}}')  # an earlier start's
    with started(folder, {EP: 2, "expert_counts_path": str(counts)}, device="npu", dp=2) as (actor, _, _):
        completions = [assert_samples_from_actor(actor, (seed,))[0] for seed in (1, 2)]

    model, expected = AutoModelForCausalLM.from_pretrained(folder), torch.zeros(2, 8, dtype=torch.long)

    def count(row, experts, arguments):
        row += arguments[1].flatten().bincount(minlength=8)

    for row, layer in zip(expected, model.model.layers[1:], strict=True):
        layer.mlp.experts.register_forward_pre_hook(partial(count, row))
    for completion in completions:
        model(torch.tensor([[*PROMPT, *completion.ids[:-1]]]))
    written = json.loads((counts / "counts_1.json").read_text())
    assert [[written[str(layer)][str(e)] for e in range(8)] for layer in range(2)] == expected.tolist()

    flags = f"--json_folder {counts} --num_replicas 10 --num_groups 2 --num_nodes 1 --num_gpus 2"
    eplb.main([*flags.split(), "--output_path", str(tmp_path / "map")])
    with started(folder, {EP: 2, "expert_map_path": str(tmp_path / "map")}, device="npu", dp=2) as (
        actor,
        *_,
    ):
        assert_samples_from_actor(actor)
