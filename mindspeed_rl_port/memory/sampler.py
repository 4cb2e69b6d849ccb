"""The bytes that rollout needs on one rank."""

from math import ceil
from typing import NamedTuple

from mindspeed_rl_port.config.schema import Config
from mindspeed_rl_port.config.shape import Shape
from mindspeed_rl_port.memory.stage import FP32
from mindspeed_rl_port.memory.weights import count_weights

# The sizes that the weight stream and the built-in sampler work in. A test keeps them equal to theirs.
BUCKET_BYTES, CACHE_BYTES, MOST_ROWS = 512 << 20, 2 << 30, 256


class Sampler(NamedTuple):
    is_vllm: bool
    weights: float
    buckets: float  # of the weight stream: one as it arrives, and one as whole tensors
    work: float
    sample_cache: float  # the KV cache of the longest sample
    samples: int  # that must fit the cache at once

    @property
    def least(self) -> float:
        return self.weights + self.work + self.samples * self.sample_cache


def sampler_memory(config: Config, shape: Shape) -> Sampler:
    settings, actor = config.generate, config.actor
    is_vllm = settings.backend == "vllm" or (settings.backend == "auto" and actor.device != "cpu")
    size = FP32 if settings.dtype == "float32" else 2
    tp = settings.infer_tensor_parallel_size if is_vllm else 1
    expert_ranks = settings.ranks_per_engine if is_vllm and settings.spreads_experts else tp
    tables = 1 if shape.tied and not is_vllm else 2
    weights = count_weights(shape, range(shape.layers), tables, tp, expert_ranks).total * size
    if not shape.latent_attention:
        per_token = 2 * ceil(shape.kv_heads / tp) * shape.head_dim
    elif is_vllm:
        per_token = shape.kv_rank + shape.rotary_dim
    else:
        per_token = 2 * shape.heads * (shape.plain_dim + shape.rotary_dim)
    cache_size = FP32 if actor.device == "cpu" and not is_vllm else size
    sample_cache = per_token * shape.layers * cache_size * config.max_sample_tokens

    rows = settings.max_num_seqs or MOST_ROWS
    if not is_vllm:
        share = ceil(actor.global_batch_size / actor.num_ranks) * config.rl.n_samples_per_prompt
        rows = min(settings.max_num_seqs or min(max(CACHE_BYTES // sample_cache, 1), MOST_ROWS), share)
    ffn = max(shape.dense_ffn / tp, shape.top_k * (shape.expert_ffn + shape.hidden))
    work = settings.max_num_batched_tokens * (3 * ffn + 4 * shape.hidden) * size
    work += 3 * rows * shape.vocabulary * FP32
    bucket = min(
        max(BUCKET_BYTES, shape.vocabulary * shape.hidden * (2 if actor.bf16 else FP32)), weights * tp
    )
    return Sampler(
        is_vllm, weights, 2 * bucket * (actor.num_ranks > 1), work, sample_cache, 1 if is_vllm else rows
    )
