"""LoRA adapters beside Megatron's linear layers, whose own weights are frozen.

Tensor parallelism cuts one factor, as it cuts the layer. Every rank holds the whole of the other one, and
only the narrow product x A^T is ever sent.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mindspeed_rl_port.config.schema.role import LoraConfig
from mindspeed_rl_port.families.lora import Adapted, adapted_linears
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.families.tensors import COLUMNS, ROWS, LinearSizes, WeightMapping
from mindspeed_rl_port.models.architecture import Shapes
from mindspeed_rl_port.models.low_rank import AddWidened, Narrow
from mindspeed_rl_port.models.shards import Reader

Factors = tuple[Tensor, Tensor]


class Adapter(nn.Module):
    """`a` and `b` stack the factors of the Hugging Face modules that one Megatron linear fuses."""

    places: Tensor | None
    first_a: Tensor | None
    first_b: Tensor | None

    def __init__(
        self, weight: Tensor, rows: Sequence[Tensor], shares_a: bool, lora: LoraConfig, split: int | None
    ) -> None:
        """`rows` are those of the layer's `weight` that belong to each adapted module."""
        super().__init__()
        self.scale, self.split, self.is_reference = lora.scale, split, False
        self._outputs, self._count = len(weight), 1 if shares_a else len(rows)
        self.a = nn.Parameter(weight.new_empty(self._count * lora.lora_r, weight.shape[1]))
        self.b = nn.Parameter(weight.new_empty(sum(map(len, rows)), lora.lora_r))
        places = torch.cat([own * self._count + number % self._count for number, own in enumerate(rows)])
        is_in_place = len(rows) == 1 and len(self.b) == len(weight)
        self.register_buffer("places", None if is_in_place else places, persistent=False)
        self.register_buffer("first_a", None, persistent=False)
        self.register_buffer("first_b", None, persistent=False)

    def keep_as_reference(self) -> None:
        """Otherwise the reference has no adapter, which is the same as one whose B is still zero."""
        self.first_a, self.first_b = self.a.detach().clone(), self.b.detach().clone()

    def forward(self) -> Factors | None:
        """A, and a B in the layer's order of rows, which is zero where a row meets another module's A.

        It is called as a module, since that is what makes Megatron wait for an overlapped parameter gather.
        """
        a, b = (self.first_a, self.first_b) if self.is_reference else (self.a, self.b)
        if a is None or b is None:
            return None
        if self.places is not None:
            spread = b.new_zeros(self._outputs * self._count, b.shape[1]).index_copy_(0, self.places, b)
            b = spread.view(self._outputs, -1)
        return a, b


def add_adapters(chunk: GPTModel, shape: Shape, lora: LoraConfig) -> None:
    """Freezes all else but a value head."""
    for name, weight in chunk.named_parameters():
        weight.requires_grad_(name == "output_layer.score")
    if chunk.pre_process:
        chunk.embedding.register_forward_hook(_with_gradient)
    table, adapted = shape.tensors(), adapted_linears(shape, lora.lora_target_modules)
    for layer, (path, targets) in product(chunk.decoder.layers, adapted.items()):
        sizes = shape.linear_sizes(layer.layer_number - 1)
        if targets.modules[0] in sizes:
            is_expert = "{}" in path
            for expert in range(layer.mlp.num_local_experts if is_expert else 1):
                linear = layer.get_submodule(path.format(expert))
                mapping = table[f"{path}.weight"]
                rows = _rows_of(targets, mapping, sizes, shape, len(linear.weight))
                linear.adapter = Adapter(linear.weight, rows, targets.shares_a, lora, mapping.split)
                _connect(linear, chunk.config, is_expert)


def _with_gradient(embedding: nn.Module, args: Any, hidden: Tensor) -> Tensor:
    """Megatron's recompute runs a layer's backward pass only if the layer's input needs a gradient."""
    return hidden.detach().requires_grad_(torch.is_grad_enabled())


def _rows_of(
    targets: Adapted, mapping: WeightMapping, sizes: LinearSizes, shape: Shape, local_rows: int
) -> list[Tensor]:
    """This rank's rows of the fused weight, for each adapted module."""
    outputs = {module: sizes[module][0] for module in (p.removesuffix(".weight") for p in mapping.parts)}
    ranks = sum(outputs.values()) // local_rows
    rounds = shape.kv_heads // ranks if mapping.per_kv_head else 1
    in_a_round = [size // ranks // rounds for size in outputs.values()]
    rows = dict(zip(outputs, torch.arange(local_rows).view(rounds, -1).split(in_a_round, 1), strict=True))
    return [rows[module].flatten() for module in targets.modules]


def _connect(linear: Any, config: TransformerConfig, is_expert: bool) -> None:
    """Adds the adapter's output to the layer's, and says which gradients are partial sums over TP."""
    adapter = linear.adapter
    ranks = config.expert_tensor_parallel_size if is_expert else config.tensor_model_parallel_size
    for factor, cut_by in ((adapter.a, COLUMNS), (adapter.b, ROWS)):
        if adapter.split != cut_by and ranks > 1:
            # Under sequence parallelism a rank sees a part of the tokens, or of an expert's width.
            factor.sequence_parallel = config.sequence_parallel
            if is_expert:  # Megatron's gradient norm counts every rank's experts, except what is `shared`
                factor.shared = parallel_state.get_expert_tensor_parallel_rank() > 0
    exchange = None  # the token dispatcher gathers an expert's inputs, and sums its outputs
    if ranks > 1 and not is_expert:
        exchange = _EXCHANGES.get((adapter.split, config.sequence_parallel))
    waiting: list[Factors] = []  # the narrow product and B, while the layer runs
    linear.register_forward_pre_hook(partial(_before_layer, waiting))
    linear.register_forward_hook(partial(_after_layer, waiting, exchange))


_EXCHANGES = {  # by the weight's cut and sequence parallelism: what the layer does to its own rows
    (ROWS, False): tensor_parallel.copy_to_tensor_model_parallel_region,
    (ROWS, True): tensor_parallel.gather_from_sequence_parallel_region,
    (COLUMNS, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
    (COLUMNS, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
}


def _before_layer(waiting: list[Factors], linear: Any, inputs: tuple[Tensor, ...]) -> Any:
    # A grouped expert's linear takes no input, and apply_kernels.py applies its adapter.
    if not inputs or (factors := linear.adapter()) is None:
        return None
    rows, narrow = Narrow.apply(inputs[0], factors[0])
    waiting[:] = [(narrow, factors[1])]
    return rows, *inputs[1:]


def _after_layer(waiting: list[Factors], exchange: Any, linear: Any, inputs: Any, result: Any) -> Any:
    if not waiting:
        return None
    (output, bias), (narrow, b) = result, waiting.pop()
    return AddWidened.apply(output, exchange(narrow) if exchange else narrow, b, linear.adapter.scale), bias


def adapters_in(chunks: Sequence[nn.Module]) -> list[Adapter]:
    return [module for chunk in chunks for module in chunk.modules() if isinstance(module, Adapter)]


@contextmanager
def as_reference(chunks: Sequence[nn.Module]) -> Iterator[None]:
    """Inside, the model is the one that the run started from."""
    adapters = adapters_in(chunks)
    for adapter in adapters:
        adapter.is_reference = True
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.is_reference = False


def drawn_adapters(shapes: Shapes, seed: int) -> Reader:
    """PEFT's distributions. An A is drawn whole from the seed and its name, so every layout gets the same."""

    def read(name: str, index: tuple[slice, ...]) -> Tensor:
        values = torch.zeros(shapes[name])
        if ".lora_A." in name:
            bound = values.shape[1] ** -0.5
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            values.uniform_(-bound, bound, generator=generator)
        return values[index]

    return read
