"""The bytes that one rank of a pipeline stage holds for one role."""

from math import ceil
from typing import NamedTuple

from mindspeed_rl_port.config.pipeline import layers_of_chunks
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES, KernelConfig
from mindspeed_rl_port.families.lora import adapted_linears
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.memory import working_sizes
from mindspeed_rl_port.memory.weights import FP32, count_adapters, count_weights, value_bytes


class Workload(NamedTuple):
    """A pass over a batch, on one data-parallel replica."""

    tokens: int  # in the largest micro-batch
    micro_batches: int


class LayerActivations(NamedTuple):
    """What a layer keeps for its backward pass, in bytes for each token of the rank's stream."""

    between: float  # the norms, routing, and adapters' narrow products
    attention: float
    mlp: float


class Forms(NamedTuple):
    """The fused forms that change what a rank holds. The devices' own lists would need torch."""

    adam: bool
    norm: bool
    swiglu: bool
    compiled: bool
    grouped_gemm: bool


def forms_on(device: str, keys: KernelConfig) -> Forms:
    """Whether Ascend can compile is not known here, so there only `fused_kernels: true` counts."""
    always = device in ("cpu", "cuda")
    compiled = device == "cuda" if keys.fused_kernels is None else keys.fused_kernels
    return Forms(
        adam=always or keys.fused_kernels is not False,
        norm=always or keys.use_fused_rmsnorm,
        swiglu=device == "cpu" or compiled or (keys.use_fused_swiglu and device != "cuda"),
        compiled=compiled,
        grouped_gemm=keys.moe_grouped_gemm and device != "cpu",
    )


class StageMemory:
    def __init__(self, config: Config, name: str, shape: Shape, number: int) -> None:
        role, device = config.roles[name], config.run.device
        self._role, self._layout, self._shape, self._number = role, role.layout, shape, number
        stages, self._tp = role.layout.pipeline_model_parallel_size, role.layout.tensor_model_parallel_size
        self._chunks = layers_of_chunks(role, shape.layers)[number::stages]
        self._embeds, self._has_head = number == 0, number == stages - 1 and ROLES[name].head == "language"
        self._size = value_bytes(role)
        self._own_rows = 1 / self._tp if role.layout.sequence_parallel else 1
        self._row = shape.hidden * self._size * self._own_rows  # between layers
        self._on_cpu = device == "cpu"
        self._fused = forms_on(device, role.kernels)
        self._table = 0 if role.has_adapters else shape.vocabulary * shape.hidden / self._tp  # if trained
        self._expert_tp = 1 if role.layout.moe_tp_extend_ep else self._tp

        tables = self._embeds + self._has_head - (shape.tied and self._embeds and self._has_head)
        expert_ranks = self._tp * role.layout.expert_model_parallel_size
        has_several = shape.experts * self._expert_tp > expert_ranks
        self._grouped = self._fused.grouped_gemm and has_several
        layers = [layer for chunk in self._chunks for layer in chunk]
        weights = count_weights(shape, layers, tables, self._tp, expert_ranks)
        adapters = count_adapters(shape, role.lora, layers, self._tp, expert_ranks, self._expert_tp)
        trained = adapters if role.has_adapters else weights
        share = (trained.common * self._tp + trained.experts * expert_ranks) * stages / role.layout.num_ranks
        self._updated = share if role.optimizer.use_distributed_optimizer else trained.total
        saved_size = self._size if config.run.no_save_optim else 3 * FP32
        self.saved = share * saved_size * (name in config.trained_roles)  # replicas share out a checkpoint
        self._layers = {form: self._layer(shape.forms.index(form)) for form in set(shape.forms)}

        # What belongs on the device, by the names that `offload_train_*` has for its parts.
        self.state = {"param": (weights.total + adapters.total) * self._size}
        if name in config.trained_roles:
            copies = 2 + role.bf16  # Adam's moments, and fp32 master weights
            self.state |= {"grad": trained.total * FP32, "optimizer": self._updated * copies * FP32}
        self.swapped_state = self.state.pop("optimizer", 0) if role.optimizer.swap_optimizer else 0

    def step(self) -> float:
        """What an optimizer step adds to the state that is on the device."""
        largest = self._table if self._embeds or self._has_head else self._shape.hidden**2 / self._tp
        if self._role.has_adapters:
            largest = self._role.lora.lora_r * max(2 * self._shape.dense_ffn / self._tp, self._shape.hidden)
        extra = 0 if self._fused.adam else 2 * min(largest, self._updated) * FP32
        if self._role.optimizer.swap_optimizer:
            moments = 2 * min(max(working_sizes.SWAP_ELEMENTS, largest), self._updated)
            extra += (self._updated * self._role.bf16 + moments) * FP32
        return extra

    def forward(self, load: Workload) -> float:
        """A pass with no gradient keeps nothing from one layer to the next."""
        tokens = self._tokens(load)
        widest = max(
            self._copies_at_work(), *(max(layer.attention, layer.mlp) for layer in self._layers.values())
        )
        return max(tokens * (widest + 3 * self._row) + self._delta_work(tokens), self._logits(tokens))

    def backward(self, load: Workload) -> float:
        tokens, layout = self._tokens(load), self._layout
        kept = [self._kept(chunk) for chunk in self._chunks]
        held = tokens * self._in_flight(load) * sum(kept) / len(kept)
        layers = self._layers.values()
        # The gradients that are alive within one layer.
        working = max(max(layer.attention, 0.5 * layer.mlp, self._copies_at_work()) for layer in layers)
        if layout.recompute_granularity == "full":
            together = (layout.recompute_num_layers or 1) if layout.recompute_method == "uniform" else 1
            working += min(together, max(map(len, self._chunks))) * max(map(sum, layers))
        elif layout.recompute_activation_function:
            working += max(layer.mlp for layer in layers)
        head = self._has_head * (self._table * self._size + self._logits(tokens))
        # A tied head's gradient waits for the embedding's, and their sum is a third table.
        tables = self._embeds * (3 if self._shape.tied and self._has_head else 1)
        return held + max(
            tokens * working + self._delta_work(tokens), head, tables * self._table * self._size
        )

    def swapped_activations(self, load: Workload) -> float:
        """What swap_attention moves to the host."""
        attention = max(layer.attention for layer in self._layers.values())
        layers = max(map(len, self._chunks)) * self._in_flight(load)
        return self._layout.swap_attention * self._tokens(load) * layers * attention

    def _copies_at_work(self) -> float:
        """What a layer with experts needs for a moment, in bytes for each token, beyond what it keeps."""
        shape, copies = self._shape, self._shape.top_k * self._own_rows * self._expert_tp
        if all(shape.is_dense[layer] for chunk in self._chunks for layer in chunk):
            return 0
        # Each move of the copies has a source and a target. Ranks that split an expert sum them in fp32.
        moved = shape.hidden * (self._size + (FP32 if self._expert_tp > 1 else self._size))
        # Unfused, the gradient of the router's weight takes three products in fp32, of all experts at once.
        weighted = (
            3 * FP32 * shape.expert_ffn / self._expert_tp * (self._grouped and not self._fused.compiled)
        )
        return copies * max(moved, weighted)

    def _delta_work(self, tokens: int) -> float:
        delta, cp = self._shape.delta, self._layout.context_parallel_size
        return delta.working_bytes(self._tp, cp, tokens, self._on_cpu) if delta else 0

    def _tokens(self, load: Workload) -> int:
        return ceil(load.tokens / self._layout.context_parallel_size)

    def _in_flight(self, load: Workload) -> int:
        """Forward passes through a chunk that wait for their backward pass, under Megatron's schedules."""
        stages, rounds = self._layout.pipeline_model_parallel_size, len(self._chunks)
        later = stages - 1 - self._number
        warm_up = later if rounds == 1 else 2 * later + (rounds - 1) * stages
        return min(warm_up + 1, load.micro_batches * rounds)

    def _kept(self, chunk: range) -> float:
        layout, total = self._layout, self._row
        recomputed = (layout.recompute_num_layers or 1) if layout.recompute_granularity == "full" else 0
        if recomputed and layout.recompute_method == "uniform":
            return total + ceil(len(chunk) / recomputed) * self._row
        for number in chunk[recomputed:]:
            layer = self._layers[self._shape.forms[number]]
            total += layer.between + layer.attention * (not layout.swap_attention)
            total += layer.mlp * (not layout.recompute_activation_function)
        return total + len(chunk[:recomputed]) * self._row

    def _logits(self, tokens: int) -> float:
        """A chunk's logits and probabilities, the last chunk's, and the head's input with its gradient."""
        hidden, width = self._shape.hidden, self._shape.vocabulary / self._tp
        most = working_sizes.CHUNK_LOGITS if self._on_cpu else working_sizes.ACCELERATOR_CHUNK_LOGITS
        columns = min(max(most / max(tokens, hidden), working_sizes.MIN_CHUNK_COLUMNS), width)
        inputs = self._norm(hidden) * self._own_rows + hidden * (2 * self._size + FP32)
        if self._fused.compiled:
            columns = working_sizes.FUSED_CHUNK_COLUMNS
        chunk = columns * (self._size if self._fused.compiled else FP32)
        return self._has_head * tokens * (chunk * (2 if columns >= width else 3) + inputs)

    def _norm(self, width: int) -> int:
        """Without its output. Unfused, it keeps its input and the normalised input in fp32."""
        fused = self._fused.norm or self._shape.norm_offset
        return width * (self._size if fused else 2 * FP32)

    def _layer(self, layer: int) -> LayerActivations:
        shape, role = self._shape, self._role
        norms = 2 * (self._norm(shape.hidden) * self._own_rows + self._row)
        norms += self._adapter_bytes(layer) if role.has_adapters else 0
        attention = shape.attention_bytes(self._tp, self._own_rows, self._size, self._norm(1))
        if shape.delta and shape.kinds[layer] == "delta":
            attention = shape.delta.kept_bytes(self._tp, self._layout.context_parallel_size, self._size)
        # Gate, up and their product. Unfused, also the activated gate and a copy of up.
        per_unit = self._size * (3 if self._fused.swiglu else 5)
        if shape.is_dense[layer]:
            return LayerActivations(norms, attention, per_unit * shape.dense_ffn / self._tp)
        expert_tp = self._expert_tp
        routed = shape.top_k * self._own_rows * expert_tp  # if the router spreads tokens evenly
        # The product again, times the router's weight, unless one kernel does both.
        weighted = self._size * (not (self._fused.compiled and self._grouped))
        experts = routed * (per_unit + weighted) * shape.expert_ffn / expert_tp
        dispatched = routed * shape.hidden * self._size
        # Its scores, and each copy's weight and indices. No fp32 copy of its input is kept.
        router = (4 * shape.experts + 12 * shape.top_k) * FP32 * self._own_rows
        shared = per_unit * shape.shared_ffn / self._tp
        return LayerActivations(norms + router + dispatched, attention, experts + shared)

    def _adapter_bytes(self, layer: int) -> float:
        """Each A's output. A layer's input is counted as in full training, even where no adapter keeps it."""
        shape, lora = self._shape, self._role.lora
        present = shape.linear_sizes(layer)
        routed = shape.top_k * self._own_rows * self._expert_tp
        factors = sum(
            (1 if shares_a else len(modules)) * (routed if "{}" in linear else 1)
            for linear, (modules, shares_a) in adapted_linears(shape, lora.lora_target_modules).items()
            if modules[0] in present
        )
        return factors * lora.lora_r * self._size
