"""One model on one rank: forward passes and train steps through Megatron's schedule."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from mindspeed_rl_port.algorithms.tokens import Loss, Tokens
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.memory import HostCopy
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.engine.optimizer import make_trainable, take_step
from mindspeed_rl_port.models.builder import load_model
from mindspeed_rl_port.models.heads import Outputs
from mindspeed_rl_port.models.packed import Packed, pack
from mindspeed_rl_port.packing.sample import Floats, Sample
from mindspeed_rl_port.packing.stream import build_stream
from mindspeed_rl_port.weights.source import WeightSource
from mindspeed_rl_port.weights.stream import stream_tensors

MicroBatch = Sequence[Sample]
# Runs on the last stage, on a micro-batch's outputs. Returns what to differentiate and what to keep.
Finish = Callable[[MicroBatch, Packed, Tensor, Tensor], tuple[Tensor, Any]]


class _GatherOutputs(torch.autograd.Function):
    """Each context-parallel rank then computes the same loss, so backward takes its part and sums nothing."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, slots: Tensor, count: int) -> Tensor:
        ctx.slots = slots
        whole = local.new_zeros(count).index_copy_(0, slots, local)
        dist.all_reduce(whole, group=parallel_state.get_context_parallel_group())
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad[ctx.slots], None, None


def as_tokens(samples: MicroBatch, output: Tensor, entropy: Tensor) -> Tokens:
    to_device = partial(torch.as_tensor, device=output.device)
    targets = {
        name: to_device(np.concatenate([s.targets[name] for s in samples])) for name in samples[0].targets
    }
    return Tokens(output, entropy, to_device([sample.num_scored for sample in samples]), targets)


class Engine:
    """Results are those of this rank's data-parallel share. Only the last pipeline stage has any."""

    def __init__(
        self, config: Config, role: RoleConfig, source: WeightSource, device: Device, trainable: bool
    ) -> None:
        self.role, self.device, self._rl = role, device, config.rl
        self._temperature = config.generate.sampling_config.temperature if config.on_policy else 1.0
        self.model = load_model(role, source.config, source.shapes, source.reader(), device)
        self.modules: Sequence[Any] = self.model.chunks
        self.host_copy = HostCopy(device.place)
        if trainable:
            self.modules, self.optimizer = make_trainable(self.model.chunks, role, device.fused(role).adam)

    @torch.no_grad()
    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        """Each sample's log-probs or values, in the order given."""

        def finish(samples: MicroBatch, packed: Packed, output: Tensor, _: Tensor) -> tuple[Tensor, Any]:
            return output.sum(), output.split([sample.num_scored for sample in samples])

        kept = self._run(micro_batches, finish, forward_only=True)
        return [output.cpu().numpy() for outputs in kept for output in outputs]

    def backward(
        self, micro_batches: Sequence[MicroBatch], loss: Loss, total_tokens: int
    ) -> dict[str, float]:
        """Leaves the whole mini-batch's gradient in place. `total_tokens` counts all ranks' input tokens."""

        def finish(
            samples: MicroBatch, packed: Packed, output: Tensor, entropy: Tensor
        ) -> tuple[Tensor, Any]:
            # A filler has nothing to score, but must still run backward for the other ranks' sake.
            terms = loss(as_tokens(samples, output, entropy)) if samples else {"loss": output.sum()}
            counts = {
                "tokens/useful": packed.num_real,
                "tokens/computed": len(packed.tokens) * self.role.layout.context_parallel_size,
            }
            return terms["loss"], {name: term.detach() for name, term in terms.items()} | counts

        for module in self.modules:
            module.zero_grad_buffer()
        self.optimizer.zero_grad()
        totals: Counter[str] = Counter()
        for terms in self._run(micro_batches, finish, forward_only=False, token_weight=1 / total_tokens):
            totals.update(terms)
        return {name: total.item() if isinstance(total, Tensor) else total for name, total in totals.items()}

    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping."""
        return take_step(self.optimizer, self.role, lr)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        # Otherwise the last step's weights would arrive with the next forward pass.
        if self.role.optimizer.overlap_param_gather:
            for module in self.modules:
                module.start_param_sync(force_sync=True)
        return stream_tensors(self.model.shards, self.device.place)

    # Megatron wraps a few small functions in torch.compile, which would need a compiler on every node.
    @torch.compiler.set_stance("force_eager")
    def _run(
        self,
        micro_batches: Sequence[MicroBatch],
        finish: Finish,
        forward_only: bool,
        token_weight: float = 0.0,
    ) -> list[Any]:
        def conclude(samples: MicroBatch, packed: Packed, local: Outputs) -> tuple[Tensor, Tensor, Any]:
            whole = (_GatherOutputs.apply(part, packed.output_slots, packed.num_outputs) for part in local)
            loss, kept = finish(samples, packed, *whole)
            return loss, torch.tensor(0, dtype=torch.int), kept  # with three values, Megatron scales nothing

        def forward_step(batches: Iterator[tuple[MicroBatch, Packed]], module: Any) -> tuple[Tensor, Any]:
            samples, packed = next(batches)
            output = module(packed.tokens[None], None, None, packed_seq_params=packed)
            return output, partial(conclude, samples, packed)

        streams = (build_stream(m, self._rl.share_prompt, self._rl.use_remove_padding) for m in micro_batches)
        packs = [
            pack(stream, self.device, self._temperature, token_weight, not forward_only) for stream in streams
        ]
        for module in self.modules:
            module.train(not forward_only)
        kept: list[Any] = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[zip(micro_batches, packs, strict=True) for _ in self.modules],
            model=list(self.modules),
            num_microbatches=len(packs),
            seq_length=0,  # stages tell each other each micro-batch's length
            micro_batch_size=1,
            forward_only=forward_only,
        )
        return kept
