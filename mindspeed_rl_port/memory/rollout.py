"""The bytes that rollout needs on one rank."""

from math import ceil
from typing import NamedTuple

from mindspeed_rl_port.config.expert_map import expert_map_at_hand
from mindspeed_rl_port.config.hardware import NCCL_MIB, is_ascend
from mindspeed_rl_port.config.hccl import VLLM_SEQUENCES, dispatch_buffer_mib, hccl_buffer_mib
from mindspeed_rl_port.config.rules.vllm_lora import VLLM_RANKS
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.memory.weights import FP32, count_adapters, count_weights, value_bytes
from mindspeed_rl_port.memory.working_sizes import BUCKET_BYTES, CACHE_BYTES, MOST_ROWS, SENT_BUCKET_BYTES

# vllm-ascend gives its communicators these buffers, whatever HCCL_BUFFSIZE says.
VLLM_GROUP_MIB, VLLM_DP_GROUP_MIB = 200, 50
GRAPH_BYTES = 1 << 30  # an assumption, for the driver's records and one decoding step's tensors
NVIDIA_SEQUENCES = 1024  # vLLM's max_num_seqs on a device of 70 GiB or more


class RolloutMemory(NamedTuple):
    is_vllm: bool
    weights: float  # with any adapters
    buckets: float  # a sync's peak on the actor's device, beyond the actor's weights and the sampler's
    received: float  # a sync's peak on a separate sampler's device, beside its cache
    asleep: float  # with LoRA, the base that it keeps while the actor trains on its device
    work: float
    sample_cache: float  # the KV cache of the longest sample
    samples: int  # that must fit the cache at once
    communicators: float  # vLLM's own. They stay while it sleeps
    graphs: float  # and so do these

    @property
    def buffers(self) -> float:
        return self.communicators + self.graphs

    @property
    def least(self) -> float:
        return self.weights + self.work + self.samples * self.sample_cache

    def taken(self, share: float) -> float:
        """vLLM fills its share of the device with cache."""
        return max(self.least, share * self.is_vllm)


def sample_cache_bytes(config: Config, token_bytes: int, state_bytes: int) -> int:
    """Of the longest sample. A delta net has a state after the prompt, and one after the answer."""
    return config.max_sample_tokens * token_bytes + 2 * state_bytes


def builtin_cache_samples(config: Config, sample_bytes: int) -> int:
    """How many of the longest samples the built-in sampler's cache has room for."""
    samples = config.generate.max_num_seqs or min(max(CACHE_BYTES // sample_bytes, 1), MOST_ROWS)
    # Otherwise a rank's share bounds what it uses, but an episode may take any number of turns.
    return min(samples, _share(config)) if config.rl.has_agent else samples


def _share(config: Config) -> int:
    return ceil(config.most_groups_in_flight / config.sampling_devices) * config.rl.n_samples_per_prompt


def sampler_memory(config: Config, shape: Shape) -> RolloutMemory:
    settings = config.generate
    is_vllm = config.may_use_vllm
    size = FP32 if settings.dtype == "float32" else 2
    tp = settings.infer_tensor_parallel_size if is_vllm else 1
    expert_ranks = settings.ranks_per_engine if is_vllm and settings.spreads_experts else tp
    tables = 1 if shape.tied and not is_vllm else 2
    common, experts = count_weights(shape, range(shape.layers), tables, tp, expert_ranks)
    if is_vllm and shape.experts and (expert_map := expert_map_at_hand(settings)):
        experts *= expert_map.slots / shape.experts
    weights = (common + experts + _adapters(config, shape, tp, expert_ranks)) * size
    cache_size = FP32 if config.run.device == "cpu" and not is_vllm else size
    sample_cache = sample_cache_bytes(config, *shape.cache_bytes(tp, is_vllm, cache_size))

    rows, samples = settings.max_num_seqs or MOST_ROWS, 1
    if not is_vllm:
        rows = min(builtin_cache_samples(config, sample_cache), _share(config))
        # Episodes' histories take as much again, and one sample is on its way in or out.
        samples = 2 * rows + 1 if config.rl.has_agent else rows
    ffn = max(shape.dense_ffn / tp, shape.top_k * (shape.expert_ffn + shape.hidden))
    work = settings.max_num_batched_tokens * (3 * ffn + 4 * shape.hidden) * size
    work += 3 * rows * shape.vocabulary * FP32
    if not is_vllm and cache_size < FP32:  # a decoding step widens one layer's keys, half of what it caches
        work += rows * config.max_sample_tokens * shape.cached_values(1, False) / 2 * FP32
    # After the stream, vLLM copies one layer's gate and up projections at a time into a kernel's layout.
    copied = is_vllm * 2 / 3 * experts * size / max(shape.layers - shape.dense_layers, 1)
    buckets, received, asleep = _stream_peak(config, shape), 0.0, 0.0
    if config.separate_devices:
        buckets += SENT_BUCKET_BYTES
        # One bucket arrives while the loader still holds the last.
        received = max(2 * max(SENT_BUCKET_BYTES, _largest_tensor(config, shape)), copied)
    else:
        buckets = max(buckets, copied)
        asleep = weights * config.actor.has_adapters
    communicators = _vllm_communicators(config, shape) if is_vllm else 0
    graphs = GRAPH_BYTES * (is_vllm and config.run.device != "cpu" and not settings.enforce_eager)
    if graphs and shape.delta:
        samples = ceil(_captured_state_bytes(config, shape, size) / sample_cache)
    return RolloutMemory(
        is_vllm, weights, buckets, received, asleep, work, sample_cache, samples, communicators, graphs
    )


def _captured_state_bytes(config: Config, shape: Shape, size: int) -> float:
    """vLLM captures no graph of a delta net unless its cache has a block for each of max_num_seqs.

    A block holds the states of as many layers as have attention.
    """
    settings, deltas = config.generate, shape.kinds.count("delta")
    rows = settings.max_num_seqs or (VLLM_SEQUENCES if is_ascend(config.run) else NVIDIA_SEQUENCES)
    _, state = shape.cache_bytes(settings.infer_tensor_parallel_size, True, size)
    return rows * state * min((shape.layers - deltas) / deltas or 1, 1)


def _adapters(config: Config, shape: Shape, tp: int, expert_ranks: int) -> float:
    lora, is_vllm = config.actor.lora, config.may_use_vllm
    if is_vllm:
        lora = lora.replace(lora_r=min((r for r in VLLM_RANKS if r >= lora.lora_r), default=lora.lora_r))
    expert_tp = 1 if config.generate.spreads_experts else tp
    return count_adapters(shape, lora, range(shape.layers), tp, expert_ranks, expert_tp, as_sent=True).total


def _largest_tensor(config: Config, shape: Shape) -> int:
    return max(shape.vocabulary, shape.dense_ffn) * shape.hidden * value_bytes(config.actor)


def _stream_peak(config: Config, shape: Shape) -> float:
    """A bucket arrives and its tensors are put together, while the receiver still holds the last tensor.

    LoRA has this peak too, since its first sync sends the base.
    """
    actor = config.actor
    if actor.layout.num_ranks == 1:
        return 0
    size, largest = value_bytes(actor), _largest_tensor(config, shape)
    model = count_weights(shape, range(shape.layers), 1 if shape.tied else 2).total * size
    if model <= BUCKET_BYTES:
        return model + 2 * largest
    bucket = max(BUCKET_BYTES, largest, 2 * shape.dense_ffn * shape.hidden * size)
    return 2 * bucket + largest


def _vllm_communicators(config: Config, shape: Shape) -> int:
    settings = config.generate
    if not is_ascend(config.run):
        groups = (settings.infer_tensor_parallel_size > 1) + 2 * (settings.infer_expert_parallel_size > 1)
        return groups * NCCL_MIB << 20
    mib = VLLM_GROUP_MIB if settings.infer_tensor_parallel_size > 1 else 0
    if settings.infer_expert_parallel_size > 1:
        mib += VLLM_GROUP_MIB + VLLM_DP_GROUP_MIB
    if dispatch_buffer_mib(config, shape):
        mib += hccl_buffer_mib(config, shape)
    return 2 * mib << 20
