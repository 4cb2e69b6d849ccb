"""The one kernel behind every operator: it checks the arguments, counts the work, and runs on the twins."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simulator import shapes
from simulator.driver import DRIVER
from simulator.ledger import LEDGER, DeviceError
from simulator.nested import map_tensors, tensors_in
from simulator.tensors import CPU, CPU_KERNEL, adopt, check_present, on_device, outline, twin

_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # their indices may be on the host
# The host needs a value, or the size of the result.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "baddbmm_", "addmm_"}
_GATHERS = {"gather", "index", "index_select", "embedding"}
_SCATTERS = {"scatter_", "scatter_add_", "index_add_", "index_copy_", "index_put_", "_index_put_impl_"}
_OVERWRITES = {"copy_", "zero_", "fill_"}
# These only rearrange a tensor's sizes and strides, and the CPU's kernels do that for any device.
_VIEWS = {"as_strided", "as_strided_", "view", "_reshape_alias", "unfold", "set_", "is_set_to"}
_LEFT_TO_TORCH = {"_unsafe_view", "lift_fresh", "is_pinned", "_pin_memory", "_has_same_storage_numel"}


class Kernel:
    """`body` computes on host tensors, and `on_shapes` on meta tensors."""

    def __init__(
        self, name: str, body: Callable[..., Any], on_shapes: Callable[..., Any] | None = None
    ) -> None:
        self.name, self._body, self._on_shapes = name, body, on_shapes or body
        self._takes_a_pattern = name.endswith("_like") or name.startswith("new_")  # and reads no values
        self._launches = "empty" not in name and name not in ("resize_", "_local_scalar_dense")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        DRIVER.start()
        given = tensors_in((args, kwargs))
        self._check(given, args, kwargs)
        target = kwargs.get("device")
        stays = target is None or target.type not in ("cpu", "meta")
        kwargs.pop("pin_memory", None)
        if self._takes_a_pattern:
            kwargs["device"] = target = target or args[0].device
            args, given = (outline(args[0]), *args[1:]), []
        if target is not None and stays:
            kwargs["device"] = CPU
        for tensor in filter(on_device, given):
            check_present(tensor)
        if DRIVER.shapes_only and shapes.lacks_values(self.name, given, args, kwargs, stays):
            result = shapes.run(self.name, self._on_shapes, given, args, kwargs, stays)
        else:
            result = self._compute(args, kwargs, stays)
        if self._launches:
            self._count(given, tensors_in(result), args)
        return result

    def _check(self, given: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        on_host = [tensor for tensor in given if tensor.is_cpu]
        if self.name in _COPIES:
            crosses = on_host or kwargs.get("device") == CPU
            if crosses and not (kwargs.get("non_blocking") or (len(args) > 2 and args[2])):
                LEDGER.wait()
        elif self.name in _INDEXING and on_device(args[0]):
            indices = [index for index in args[1] if index is not None]
            if any(index.is_cpu or index.dtype == torch.bool for index in indices):
                LEDGER.wait()
            if len(args) > 2 and args[2].is_cpu and args[2].dim():
                raise DeviceError(f"{self.name} writes host values into a device tensor")
        elif self.name in _READS or (self.name == "repeat_interleave" and "output_size" not in kwargs):
            LEDGER.wait()
        # A host scalar may be read, but not written.
        if self.name not in _COPIES and not self._takes_a_pattern:
            if self.name in _INDEXING:
                mixed = args[0].is_cpu
            else:
                mixed = any(t.dim() or (self.name.endswith("_") and t is args[0]) for t in on_host)
            if mixed:
                raise DeviceError(f"{self.name} mixes host and device tensors")

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any], stays: bool) -> Any:
        originals: dict[int, Tensor] = {}

        def to_host(tensor: Tensor) -> Tensor:
            values = twin(tensor) if on_device(tensor) else tensor
            originals[id(values)] = tensor
            return values

        def to_device(values: Tensor) -> Tensor:
            original = originals.get(id(values))
            if original is None:
                return adopt(values)
            return original if original.shape == values.shape else adopt(values, into=original)

        args, kwargs = map_tensors(to_host, (args, kwargs))
        result = self._body(*args, **kwargs)
        return map_tensors(to_device, result) if stays else result

    def _count(self, given: list[Tensor], results: list[Tensor], args: tuple[Any, ...]) -> None:
        work = LEDGER.work
        work.kernels += 1
        if self.name in _PRODUCTS:
            work.product_flops += 2 * results[0].numel() * tensors_in(args)[-1].shape[-2]
        elif self.name in ("npu_grouped_matmul", "_grouped_mm"):
            left, right = given[:2]
            work.kernels += self.name == "_grouped_mm"  # one more lays out the groups
            work.product_flops += 2 * left.numel() * right.shape[-1]
        elif self.name in _GATHERS:
            work.other_bytes += 2 * _bytes(results[0])
        elif self.name in _SCATTERS:
            work.other_bytes += 3 * _bytes(given[-1])
        elif "attention" not in self.name:
            read = given[1:] if self.name in _OVERWRITES else given
            work.other_bytes += sum(map(_bytes, read)) + sum(map(_bytes, results))


def _bytes(tensor: Tensor) -> int:
    """An expanded dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _operators() -> Iterator[tuple[Any, Callable[..., Any]]]:
    """torch composes some operators from others. The rest get a kernel, as they have on an accelerator."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace != "aten" or name in _LEFT_TO_TORCH or not hasattr(torch.ops.aten, name):
            continue
        native = has(full_name, "CPU")
        if not native and (has(full_name, "CompositeImplicitAutograd") or name.endswith("_backward")):
            continue
        if not native and not has(full_name, "CompositeExplicitAutograd"):
            continue
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        if name in _VIEWS or operator.is_view:
            if native:
                yield operator, partial(operator.redispatch, CPU_KERNEL)
        elif native or torch.Tag.inplace_view not in operator.tags:
            yield operator, Kernel(name, operator)


OPERATORS = list(_operators())  # at import, so that forked ranks share the work


def register(aten: torch.library.Library) -> None:
    for operator, kernel in OPERATORS:
        aten.impl(operator, kernel, "PrivateUse1")
    aten.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
