"""What one rank of a preset holds and does in each phase of an iteration, counted on the simulated device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

from mindspeed_rl_port.algorithms.losses import dpo_loss, policy_loss, sft_loss, value_loss
from mindspeed_rl_port.algorithms.tokens import Loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.config.groups import parallel_sizes
from mindspeed_rl_port.config.rules.engine import passes
from mindspeed_rl_port.config.schema.config import BatchKind, Config
from mindspeed_rl_port.engine.training_state import blocks_to_save
from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import adapter_shapes, repeated_factors
from mindspeed_rl_port.memory.estimate import largest_load, role_of, takes_one_step
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.packing.sharing import with_sharing
from mindspeed_rl_port.weights.source import WeightSource
from mindspeed_rl_port.weights.torch_dist import OPTIMIZER_PREFIX
from simulator.collectives import Communicator
from simulator.full_size import full_size_rank, peers_holding_the_rest
from simulator.ledger import LEDGER, Work

PROMPT_TOKENS = 128
_TARGETS = ("advantage", "old_log_prob", "ref_log_prob", "sampler_log_prob", "old_value", "returns")


@dataclass
class Counts:
    """Sizes are in bytes."""

    peaks: dict[str, int] = field(default_factory=dict)  # by phase, without the communicators
    communicators: int = 0
    communicator_bytes: int = 0
    pinned: int = 0
    checkpoint: float = 0  # all ranks', from this rank's bytes for each weight
    micro_batch: dict[str, float] = field(default_factory=dict)  # the actor's, forward and backward


class Process:
    """The worker of a forked group of one, which plays any rank of the preset."""

    def __init__(self, *unused: Any) -> None: ...

    def rehearse(self, config: Config, architectures: dict[str, dict[str, Any]], rank: int) -> Counts:
        with full_size_rank(config, architectures, rank) as (worker, sources):
            return _Iteration(config, worker, sources, rank).run()

    def close(self) -> None: ...


class _Iteration:
    def __init__(self, config: Config, worker: Worker, sources: dict[str, WeightSource], rank: int) -> None:
        self._config, self._worker, self._sources, self._rank = config, worker, sources, rank
        self._counts = Counts({"build": LEDGER.allocated.peak})
        sizes = parallel_sizes(config.actor, sources["actor"].config.num_hidden_layers)
        stages, rounds = sizes["pipeline_model_parallel_size"], sizes["virtual_pipeline_model_parallel_size"]
        self._fewest = stages if rounds else 1
        self._filling = 3 * stages if rounds else stages  # micro-batches, after which memory grows no more

    def run(self) -> Counts:
        config, counts = self._config, self._counts
        updates = [kind for kind in reversed(passes(config)) if "update" in kind]
        # Adam's moments exist from the first step on, so the iteration that counts is the second.
        short = {kind: self._update(kind, self._fewest) for kind in updates}["update"]
        if config.on_policy:
            with (
                self._phase("sync"),
                peers_holding_the_rest(config.actor, self._sources["actor"], self._rank),
            ):
                self._worker.sync_sampler()
            self._worker.infer("actor", [self._micro_batch("actor_forward")] * self._fewest)  # vLLM sleeps
        with self._phase("log-probs"):
            for kind in (kind for kind in passes(config) if kind not in updates):
                self._worker.infer(role_of(kind), [self._micro_batch(kind)] * self._fewest)
        with self._phase("update"):
            for kind in updates:
                if not takes_one_step(config):  # a later step finds the optimizer on the device
                    self._update(kind, self._fewest)
                count = min(largest_load(config, kind).micro_batches, self._filling)
                count = self._fewest * max(math.ceil(count / self._fewest), 2)
                long = self._update(kind, count)
        counts.micro_batch = self._per_micro_batch(short, long, count - self._fewest)
        with self._phase("save"):
            counts.checkpoint = sum(map(self._save, config.trained_roles))
        counts.communicators, counts.communicator_bytes = len(LEDGER.communicators), LEDGER.communicator_bytes
        counts.pinned = LEDGER.pinned.peak
        return counts

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        LEDGER.allocated.reset_peak()
        yield
        self._counts.peaks[name] = LEDGER.allocated.peak

    def _update(self, kind: BatchKind, micro_batches: int) -> Work:
        """Returns the work of the forward and backward passes alone."""
        name, samples = role_of(kind), self._micro_batch(kind)
        engine, work = self._worker.offloaders[name].engine, Work()
        backward = engine.backward

        def counted(*args: Any) -> dict[str, float]:
            with patch.object(LEDGER, "work", work):
                return backward(*args)

        with patch.object(engine, "backward", counted):
            self._worker.backward(name, [samples] * micro_batches, self._loss(name), total_tokens=1)
        self._worker.step(name, 1e-6)
        return work

    def _per_micro_batch(self, short: Work, long: Work, more: int) -> dict[str, float]:
        """A difference, which leaves out what happens once for each step."""
        return {
            "tokens": self._tokens("update"),
            "kernels": round((long.kernels - short.kernels) / more),
            "product_tflop": (long.product_flops - short.product_flops) / more / 1e12,
            "other_gb": (long.other_bytes - short.other_bytes) / more / 1e9,
            "host_waits": round((long.waits - short.waits).total() / more),
        }

    def _tokens(self, kind: BatchKind) -> int:
        """The most that the config allows, less what its layout would pad."""
        role = self._config.roles[role_of(kind)]
        step = 2 * role.layout.context_parallel_size * role.layout.tensor_model_parallel_size
        return largest_load(self._config, kind).tokens // step * step

    def _micro_batch(self, kind: BatchKind) -> list[Sample]:
        """Long responses to a short prompt, which fill the budget exactly."""
        config, role, tokens = self._config, self._config.roles[role_of(kind)], self._tokens(kind)
        count = math.ceil(tokens / (config.max_sample_tokens - PROMPT_TOKENS))
        count += count % config.sequences_per_row
        shared = config.rl.share_prompt and count > 1
        # A response's last token is not computed, and a shared prompt's last token is computed for each.
        rows = tokens - (PROMPT_TOKENS - 1) * (1 if shared else count)
        lengths = [rows // count + (place < rows % count) for place in range(count)]
        prompt = np.ones(PROMPT_TOKENS, np.int32)
        samples = [Sample(0, prompt, np.full(length, n, np.int32)) for n, length in enumerate(lengths)]
        samples = with_sharing(samples) if shared else samples
        split = role.layout.context_parallel_size * (
            role.layout.tensor_model_parallel_size if role.layout.sequence_parallel else 1
        )
        Communicator.announced_shape = (tokens // split, 1, self._sources[role_of(kind)].config.hidden_size)
        return weighted([sample.with_targets(**dict.fromkeys(_TARGETS, 1.0)) for sample in samples], True)

    def _loss(self, name: str) -> Loss:
        config, rl = self._config, self._config.rl
        if name == "critic":
            return partial(value_loss, clip_range=rl.cliprange_value)
        if config.on_policy:
            return partial(policy_loss, rl=rl, kl_coef=rl.init_kl_coef if "ref" in config.roles else 0.0)
        if config.algorithm == "dpo":
            return partial(dpo_loss, kind=config.run.dpo_loss_type, beta=rl.beta, label_smoothing=0.0)
        return sft_loss

    def _save(self, name: str) -> float:
        blocks = self._worker.apply(name, blocks_to_save, not self._config.run.no_save_optim)
        weights = sum(block.values.numel() for block in blocks if not block.name.startswith(OPTIMIZER_PREFIX))
        source, role = self._sources[name], self._config.roles[name]
        saved = source.shapes
        if role.has_adapters:
            shape, targets = shape_of(source.config.to_dict()), role.lora.lora_target_modules
            factors, repeats = (
                adapter_shapes(shape, targets, role.lora.lora_r),
                repeated_factors(shape, targets),
            )
            saved = {factor: size for factor, size in factors.items() if factor not in repeats}
        return sum(block.values.nbytes for block in blocks) / weights * sum(map(math.prod, saved.values()))
