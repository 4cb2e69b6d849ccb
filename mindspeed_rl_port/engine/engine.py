"""One model on one rank: forward passes and train steps through Megatron's schedule."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from mindspeed_rl_port.algorithms.tokens import Loss, Tokens
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.memory import HostCopy
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.engine.optimizer import Master, make_trainable, masters_of
from mindspeed_rl_port.engine.route_metrics import route_metrics
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import adapter_shapes, repeated_factors
from mindspeed_rl_port.models.apply_kernels import checked_kernels
from mindspeed_rl_port.models.builder import load_model
from mindspeed_rl_port.models.heads import Outputs
from mindspeed_rl_port.models.lora import adapters_in, as_reference, drawn_adapters
from mindspeed_rl_port.models.packed import Packed, pack
from mindspeed_rl_port.models.shards import Shard, fill
from mindspeed_rl_port.packing.sample import Floats, Sample
from mindspeed_rl_port.packing.stream import build_stream
from mindspeed_rl_port.weights.source import WeightSource
from mindspeed_rl_port.weights.stream import Receivers, stream_tensors
from mindspeed_rl_port.weights.torch_dist import ShardedFiles

MicroBatch = Sequence[Sample]


def as_tokens(samples: MicroBatch, output: Tensor, entropy: Tensor) -> Tokens:
    to_device = partial(torch.as_tensor, device=output.device)
    targets = {
        name: to_device(np.concatenate([s.targets[name] for s in samples])) for name in samples[0].targets
    }
    return Tokens(output, entropy, to_device([sample.num_scored for sample in samples]), targets)


def _gathered(local: Tensor, packed: Packed) -> Tensor:
    """Each context-parallel rank then computes the same loss, so backward takes its part and sums nothing."""
    whole = local.new_zeros(packed.num_slots).index_copy(0, packed.output_slots, local)
    group = parallel_state.get_context_parallel_group()
    return tensor_parallel.reduce_from_tensor_model_parallel_region(whole, group)[packed.output_order]


def _conclude(
    samples: MicroBatch, packed: Packed, loss: Loss | None, local: Outputs
) -> tuple[Tensor, Tensor, Any]:
    """Runs on the last stage. Megatron differentiates the first of the results, and keeps the last."""
    output, entropy = (_gathered(part, packed) for part in local)
    no_tokens = torch.tensor(0, dtype=torch.int)  # with three results, Megatron scales nothing
    if loss is None:
        return output.sum(), no_tokens, output.split([sample.num_scored for sample in samples])
    # A filler has nothing to score, but must still run backward for the other ranks' sake.
    terms = loss(as_tokens(samples, output, entropy)) if samples else {"loss": output.sum()}
    computed = len(packed.tokens) * parallel_state.get_context_parallel_world_size()
    counts = {"tokens/useful": packed.num_real, "tokens/computed": computed}
    return terms["loss"], no_tokens, {name: term.detach() for name, term in terms.items()} | counts


class Engine:
    """Results are those of this rank's data-parallel share. Only the last pipeline stage has any."""

    def __init__(self, config: Config, name: str, source: WeightSource, device: Device) -> None:
        self.role = role = config.roles[name]
        self.device, self._rl = device, config.rl
        self._temperature = config.generate.sampling_config.temperature if config.on_policy else 1.0
        self._shape = shape_of(source.config.to_dict())
        self.fused, self.notices = checked_kernels(role, self._shape, device)
        self.chunks, shards = load_model(
            role, source.config, source.shapes, source.reader(), device, self.fused
        )
        self.shards = [shard for shard in shards if not shard.is_adapter]
        self.adapter_shards = [shard for shard in shards if shard.is_adapter]
        # What a checkpoint holds. Without LoRA, that includes a router's fixed selection bias.
        self.trained_shards = [s for s in shards if s.tensor.requires_grad or not role.has_adapters]
        self._start_adapters(source, is_reference_too=name == "actor" and config.reference_is_actor)
        self.host_copy = HostCopy(device.place)
        self.replicas: Sequence[Any] = ()  # a trained model's chunks, wrapped in data parallelism
        self.masters: dict[Tensor, Master] = {}
        if name in config.trained_roles:
            self.replicas, self.optimizer = make_trainable(self.chunks, role, self.fused)
            self.masters = masters_of(self.optimizer, [shard.tensor for shard in self.trained_shards])

    def _start_adapters(self, source: WeightSource, is_reference_too: bool) -> None:
        lora = self.role.lora
        shapes = adapter_shapes(self._shape, lora.lora_target_modules, lora.lora_r)
        fill(self.adapter_shards, source.adapter() if source.adapter else drawn_adapters(shapes, source.seed))
        if source.adapter and is_reference_too:
            for adapter in adapters_in(self.chunks):
                adapter.keep_as_reference()
        if source.resumed:
            fill(self.trained_shards, ShardedFiles(source.resumed).read)

    @torch.no_grad()
    def infer(self, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        """Each sample's log-probs or values, in the order given."""
        return [output.cpu().numpy() for outputs in self._run(micro_batches) for output in outputs]

    def infer_as_reference(self, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        """With the adapters that the run started from, which are none unless `load` names some."""
        with as_reference(self.chunks):
            return self.infer(micro_batches)

    def backward(
        self, micro_batches: Sequence[MicroBatch], loss: Loss, total_tokens: int
    ) -> dict[str, float]:
        """Leaves the whole mini-batch's gradient in place. `total_tokens` counts all ranks' input tokens."""
        for module in self.replicas:
            module.zero_grad_buffer()
        self.optimizer.zero_grad()
        totals: Counter[str] = Counter()
        for terms in self._run(micro_batches, loss, token_weight=1 / total_tokens):
            totals.update(terms)
        return {name: total.item() if isinstance(total, Tensor) else total for name, total in totals.items()}

    def weights(self, receivers: Receivers | None = None) -> Iterator[tuple[str, Tensor]]:
        """With LoRA, those of the base alone."""
        return self.stream(self.shards, receivers)

    def adapters(self) -> Iterator[tuple[str, Tensor]]:
        """Under PEFT's names, so an A that modules share comes once for each. B is not scaled."""
        others = defaultdict(list)
        for other, name in repeated_factors(self._shape, self.role.lora.lora_target_modules).items():
            others[name].append(other)
        stream = self.stream(self.adapter_shards)
        return ((each, tensor) for name, tensor in stream for each in (name, *others[name]))

    def stream(
        self, shards: Sequence[Shard], receivers: Receivers | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        # Otherwise the last step's weights would arrive with the next forward pass.
        if self.role.optimizer.overlap_param_gather:
            for module in self.replicas:
                module.start_param_sync(force_sync=True)
        return stream_tensors(shards, self.device.place, receivers)

    # Megatron wraps a few small functions in torch.compile, which would need a compiler on every node.
    @torch.compiler.set_stance("force_eager")
    def _run(
        self, micro_batches: Sequence[MicroBatch], loss: Loss | None = None, token_weight: float = 0.0
    ) -> list[Any]:
        """Each micro-batch's terms of the loss. With no loss it runs forward only, and gives the outputs."""

        def forward_step(batches: Iterator[tuple[MicroBatch, Packed]], module: Any) -> tuple[Tensor, Any]:
            samples, packed = next(batches)
            output = module(packed.tokens[None], None, None, packed_seq_params=packed)
            return output, partial(_conclude, samples, packed, loss)

        trains, modules = loss is not None, list(self.replicas or self.chunks)
        streams = (build_stream(samples, self._rl.use_remove_padding) for samples in micro_batches)
        packs = [pack(stream, self.device, self._temperature, token_weight, trains) for stream in streams]
        for module in modules:
            module.train(trains)
        results: list[Any] = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[zip(micro_batches, packs, strict=True) for _ in modules],
            model=modules,
            num_microbatches=len(packs),
            seq_length=0,  # stages tell each other each micro-batch's length
            micro_batch_size=1,
            forward_only=not trains,
        )
        return [*results, route_metrics(micro_batches, packs)] if trains else results
