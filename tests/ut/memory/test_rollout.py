"""HCCL's buffer, and what the planner counts for vLLM."""

import json
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_rl_port.config.expert_map import ExpertMap
from mindspeed_rl_port.config.hccl import dispatch_buffer_mib, hccl_buffer_mib, hccl_notices
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.mindspeed.model_blocks import hf_config_from_block
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.rollout import sampler_memory
from mindspeed_rl_port.models.shards import Shard, ShardSlice
from mindspeed_rl_port.weights.stream import stream_tensors

QWEN, DEEPSEEK = "dapo_qwen3_30b_a3b_A3", "grpo_deepseek_r1_671b_A3"


@pytest.fixture(autouse=True)
def no_variable(monkeypatch):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)


def preset(name, *overrides):
    config = load_config(name, overrides=overrides)
    return config, shape_of(hf_config_from_block(config.actor))


@pytest.mark.parametrize(
    ("name", "overrides", "needed", "used"),
    [
        (QWEN, (), 304, 320),
        (QWEN, ("generate_config.max_num_seqs=1024",), 608, 624),  # MindSpeed-RL sets 640 for this
        (QWEN, ("generate_config.max_num_seqs=1024", "rl_config.hccl_buffersize=640"), 608, 640),
        (QWEN, ("megatron_training.hardware=A2",), 0, 200),  # too few ranks for that operator there
        (QWEN, ("generate_config.backend=builtin",), 0, 200),
        (DEEPSEEK, (), 478, 480),
        (f"{DEEPSEEK}_eplb", (), 478, 480),
        ("grpo_deepseek_r1_671b_A2", (), 452, 464),
        ("grpo_qwen3_235b_a22b_A2", (), 132, 200),
        ("grpo_qwen25_32b_A3", ("rl_config.hccl_buffersize=64",), 0, 64),
    ],
)
def test_hccls_buffer_holds_the_dispatch_of_experts(name, overrides, needed, used):
    run = preset(name, *overrides)
    assert (dispatch_buffer_mib(*run), hccl_buffer_mib(*run)) == (needed, used)


def test_the_key_beats_the_variable_and_raising_either_is_said(monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "400")
    assert hccl_buffer_mib(*preset(QWEN)) == 400 and hccl_notices(*preset(QWEN), "npu") == []
    small = preset(QWEN, "rl_config.hccl_buffersize=256")
    (notice,) = hccl_notices(*small, "npu")
    assert notice.startswith("rl_config.hccl_buffersize is raised from 256 to 320 MiB")
    assert hccl_notices(*small, "cuda") == []
    assert hccl_notices(*preset(DEEPSEEK), "npu")[0].startswith("HCCL_BUFFSIZE is raised from 400 to 480")
    monkeypatch.setenv("HCCL_BUFFSIZE", "400MB")
    with pytest.raises(UserError, match="HCCL_BUFFSIZE=400MB should be a whole number"):
        hccl_buffer_mib(*preset(QWEN))


def test_a_maps_replicas_count_in_the_weights_and_in_hccls_buffer(tmp_path):
    layer = [[*range(16 * rank, 16 * rank + 16), (16 * rank + 16) % 128] for rank in range(8)]
    (tmp_path / "map.json").write_text(json.dumps(ExpertMap([layer] * 48).for_mindspeed_rl()))
    mapped = preset(QWEN, f"generate_config.expert_map_path={tmp_path / 'map.json'}")
    extra = sampler_memory(*mapped).weights - sampler_memory(*preset(QWEN)).weights
    assert extra == pytest.approx(48 * 3 * 2048 * 768 * 2)
    assert dispatch_buffer_mib(*mapped) == 322


@pytest.mark.parametrize(
    ("name", "mib"),
    [
        ("grpo_qwen25_7b_A3", 0),
        ("grpo_qwen25_32b_A3", 2 * 200),
        (DEEPSEEK, 2 * (200 + 200 + 50 + 480)),
        ("grpo_qwen25_7b_8xH100", 0),
        ("grpo_qwen25_32b_16xH100", 300),
    ],
)
def test_vllms_communicators_and_graphs_are_counted(name, mib):
    assert sampler_memory(*preset(name)).buffers == (mib + 1024) << 20
    assert sampler_memory(*preset(name, "generate_config.enforce_eager=true")).buffers == mib << 20


def test_graphs_of_a_delta_net_need_a_block_of_cache_for_each_sequence():
    """A block of Qwen3.5-9B has 8 layers' states, each of 32 heads of 128 x 128 in fp32, and a short tail."""
    found = sampler_memory(*preset("grpo_qwen35_9b_8xH100", "generate_config.max_num_seqs=2048"))
    assert found.least - found.weights - found.work == pytest.approx(2048 * 8 * 2 * 2**20, rel=0.04)


class PeakBytes(TorchDispatchMode):
    """Of the storages that are made under it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.live.update(t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def test_the_planned_sync_is_the_streams_peak_at_full_size(monkeypatch):
    """The embedding and the head, which are the largest tensors, cut four ways and on shapes alone."""
    config, shape = preset("grpo_qwen25_32b_A3")
    table = (shape.vocabulary, shape.hidden)
    piece = torch.empty(shape.vocabulary // 4, shape.hidden, dtype=torch.bfloat16, device="meta")
    cuts = [
        ShardSlice((name,), (table,), 0, 4, 1) for name in ("model.embed_tokens.weight", "lm_head.weight")
    ]
    shards = [Shard(cut, index, piece) for cut in cuts for index in range(4)]
    monkeypatch.setattr(dist, "all_gather_object", lambda held, own: held.__setitem__(1, own))
    monkeypatch.setattr(dist, "broadcast", lambda *_: None)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with PeakBytes() as counted:
            assert sum(1 for _ in stream_tensors(shards, piece.device)) == 2
    finally:
        dist.destroy_process_group()
    assert counted.peak == pytest.approx(sampler_memory(config, shape).buckets, rel=0.01)


def test_the_built_in_sampler_counts_one_layers_keys_in_fp32():
    def work(longest_answer):
        settings = ("backend=builtin", "max_num_seqs=4", f"sampling_config.max_tokens={longest_answer}")
        return sampler_memory(*preset(QWEN, *(f"generate_config.{each}" for each in settings))).work

    assert work(2048) - work(1024) == 4 * 1024 * (4 * 128) * 4  # rows, tokens, KV channels, bytes
