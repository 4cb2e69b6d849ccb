"""How the input stored a model, and what it held besides, so that the export opens as the input did.

A checkpoint keeps all of this in its role's folder, and so needs nothing outside itself.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_rl_port.families import text_fields
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.memory.working_sizes import BUCKET_BYTES
from mindspeed_rl_port.models.architecture import Shapes, published_tensors
from mindspeed_rl_port.weights.locations import read_json
from mindspeed_rl_port.weights.safetensors import Read, WeightFiles, fp8_block_of, nested_name, write_weights

CARRIED = "carried"  # the folder in a checkpoint
_RECORD = "form.json"
_PROCESSOR_FILES = "*processor_config.json"


class _Record(NamedTuple):
    is_nested: bool  # the text model's names start with TEXT_PREFIX
    is_stacked: bool  # a layer's experts share their tensors
    fp32: list[str]  # the endings of the names that are in fp32, whatever the others are in
    outer: dict[str, Any] | None  # a config.json that holds the text model's


class StoredForm:
    def __init__(self, family: type[Shape], folder: Path | None = None) -> None:
        """`folder` is a Hugging Face folder, or a role's in a checkpoint. It is not read again."""
        self._family = family
        self._record = _Record(False, family.exports_stacked, list(family.always_fp32), None)
        self._carried: dict[str, Tensor] = {}
        self.processor_files: dict[str, bytes] = {}
        if not (folder and family.carried and (folder / "config.json").exists()):
            return
        if (folder / CARRIED / _RECORD).exists():
            files = WeightFiles(folder / CARRIED, family=family)
            self._record = _Record(**(read_json(folder / CARRIED / _RECORD) or {}))
        else:
            fields = read_json(folder / "config.json") or {}
            if not (files := WeightFiles(folder, fp8_block_of(fields), family)).shapes:
                return
            fp32 = [ending for ending in family.always_fp32 if any(n.endswith(ending) for n in files.in_fp32)]
            outer = fields if text_fields(fields) != fields else None
            self._record = _Record(files.is_nested, files.is_stacked, fp32, outer)
        self._carried = {name: files.read(name, ()).clone() for name in files.carried}
        self.processor_files = {path.name: path.read_bytes() for path in folder.glob(_PROCESSOR_FILES)}

    @property
    def outer_config(self) -> dict[str, Any] | None:
        return self._record.outer

    def keep_in(self, role_folder: Path) -> None:
        if self._family.carried:
            (folder := role_folder / CARRIED).mkdir()
            (folder / _RECORD).write_text(json.dumps(self._record._asdict(), indent=2))
            write_weights(self._carried_bytes(), self._carried.__getitem__, folder, BUCKET_BYTES)

    def write_model(self, shapes: Shapes, read: Read, dtype: torch.dtype, target: Path) -> None:
        """A file at a time."""
        stored = self._stacked(shapes) if self._record.is_stacked else shapes
        dtypes = {
            name: torch.float32 if name.endswith(tuple(self._record.fp32)) else dtype for name in stored
        }
        names = {nested_name(name) if self._record.is_nested else name: name for name in sorted(stored)}
        sizes = {outer: math.prod(stored[name]) * dtypes[name].itemsize for outer, name in names.items()}

        def read_stored(stored_name: str) -> Tensor:
            if not (name := names.get(stored_name)):
                return self._carried[stored_name]
            if name in shapes:
                return read(name).to(dtypes[name]).contiguous()
            stack = torch.empty(stored[name], dtype=dtypes[name])
            for part, view in published_tensors({name: stack}, self._family.model_type):
                view.copy_(read(part))
            return stack

        write_weights(sizes | self._carried_bytes(), read_stored, target, BUCKET_BYTES)

    def _stacked(self, shapes: Shapes) -> Shapes:
        kinds = {stack.parts[0]: (kind, stack) for kind, stack in self._family.stacks.items()}
        stacked: dict[str, tuple[int, ...]] = {}
        for name, shape in shapes.items():
            layer, is_expert, rest = name.partition(".experts.")
            number, _, part = rest.partition(".")
            if not is_expert:
                stacked[name] = shape
            elif part in kinds:
                kind, stack = kinds[part]
                name, one = f"{layer}.experts.{kind}", (shape[0] * len(stack.parts), *shape[1:])
                experts = max(int(number) + 1, stacked.get(name, (0,))[0])
                stacked[name] = (experts, *(one[::-1] if stack.transposed else one))
        return stacked

    def _carried_bytes(self) -> dict[str, int]:
        return {name: tensor.nbytes for name, tensor in self._carried.items()}
