"""Megatron's per-rank checkpoints, `iter_N/mp_rank_TP[_PP][_EP]/model_optim_rng.pt`, as Hugging Face tensors.

The layout that wrote them is read from the folders' names and the tensors' shapes. The files are mapped,
and a *piece*, which is one rank's share of a tensor, is a view of them. So only `read` touches the values.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.tensors import COLUMNS, ENDS, ROWS, WeightMapping
from mindspeed_rl_port.models.architecture import VALUE_HEAD, Shapes
from mindspeed_rl_port.weights.torch_file import read_torch_file

TRACKER = "latest_checkpointed_iteration.txt"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FINAL_NORM = "decoder.final_layernorm.weight"
_VALUE_BIAS = "rm_head.bias"
# Other spellings of a tensor: Transformer Engine's, and MindSpeed-LLM's.
_RENAMED = {
    r"^final_layernorm": "decoder.final_layernorm",
    r"^rm_head\.weight": "output_layer.score",
    r"self_attention\.linear_qkv\.layer_norm_weight": "input_layernorm.weight",
    r"mlp\.linear_fc1\.layer_norm_weight": "pre_mlp_layernorm.weight",
    r"linear_(q|kv)_up_proj\.layer_norm_weight": r"\1_layernorm.weight",
    r"linear_(q|kv)b\.": r"linear_\1_up_proj.",
    r"router\.expert_bias": "router.selection_bias",
    r"experts\.(linear_fc[12])\.weight(\d+)": r"experts.local_experts.\2.\1.weight",
}
_NOT_WEIGHTS = re.compile(r"^mtp\.|_extra_state\d*$|local_tokens_per_expert$|attributes_weights$|inv_freq$")
Ranks = dict[tuple[int, int], Tensor]  # by tensor and expert rank
Pieces = Sequence[Tensor]
Files = dict[tuple[int, ...], dict[Any, Any]]  # by tensor, pipeline and expert rank


def is_per_rank(folder: Path) -> bool:
    return (folder / TRACKER).exists() or any(folder.glob("mp_rank_*"))


def iteration_folder(folder: Path, iteration: int | None = None) -> Path:
    """The one that the tracker file names, unless an iteration is asked for."""
    if not (folder / TRACKER).exists():
        return folder
    named = (folder / TRACKER).read_text(errors="replace").strip() if iteration is None else str(iteration)
    found = folder / (f"iter_{int(named):07d}" if named.isdecimal() else "release")
    if not any(found.glob("mp_rank_*")):
        others = sorted(str(path.parent) for path in folder.glob("*/mp_rank_00*"))
        raise UserError(
            f"{folder} has no mp_rank_* folders for iteration {named!r}. "
            f"Name a folder that has them{f', such as {others[-1]}' if others else ''}."
        )
    return found


class PerRankFiles:
    """Reads any slice of any tensor. `whole_experts` is moe_tp_extend_ep, for files that do not say."""

    def __init__(self, folder: Path, whole_experts: bool, config: PreTrainedConfig, shapes: Shapes) -> None:
        self._folder, self._shape, self._wanted = folder, shape_of(config.to_dict()), shapes
        self._tensors: dict[str, tuple[int, Pieces]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.notices: list[str] = []
        files = self._read_files()
        self._tp, stages, self._ep = (max(sizes) + 1 for sizes in zip(*files, strict=True))
        saved_args = files[min(files)].get("args") or {}
        self._whole_experts = bool(saved_args.get("moe_tp_extend_ep", whole_experts))
        tensors = self._by_layer(files, stages)
        self._local_experts = len({name for _, name in tensors if re.search(r"local_experts.*fc2", name)})
        for key, ranks in tensors.items():
            self._add(key, ranks)
        layout = f"TP {self._tp} x PP {stages} x EP {self._ep}"
        if self._tp > 1 and any(name.endswith("experts.weight1") for _, name in tensors):
            layout += f", read as moe_tp_extend_ep={str(self._whole_experts).lower()}"
        self.notices.insert(0, f"Taking the weights, and no optimizer state, from {folder} ({layout}).")

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        dim, pieces = self._tensors[name]
        index += (slice(None),) * (len(self.shapes[name]) - len(index))
        start, stop, _ = index[dim].indices(self.shapes[name][dim])
        size = pieces[0].shape[dim]
        parts = [
            piece[(*index[:dim], slice(max(start - at, 0), stop - at), *index[dim + 1 :])]
            for piece, at in zip(pieces, range(0, size * len(pieces), size), strict=True)
            if at < stop and start < at + size
        ]
        return torch.cat(parts, dim)

    def _read_files(self) -> Files:
        files = {
            tuple(map(int, path.name.split("_")[2:])): read_torch_file(path / "model_optim_rng.pt")
            for path in sorted(self._folder.glob("mp_rank_*"))
            if re.fullmatch(r"mp_rank(_\d+){1,3}", path.name)
        }
        if len({len(ranks) for ranks in files}) != 1:
            raise self._error("its mp_rank_* folders are not those of one layout")
        # With no pipeline the second number is the expert rank, and the first file has the last layer.
        if len(min(files)) == 2 and any(_FINAL_NORM in chunk for chunk in _chunks(files[min(files)])):
            return {(tp, 0, ep): file for (tp, ep), file in files.items()}
        return {(*ranks, 0, 0)[:3]: file for ranks, file in files.items()}

    def _by_layer(self, files: Files, stages: int) -> dict[tuple[Any, str], Ranks]:
        """Keyed by the model's own layer number, or None. No-op layers hold nothing, so they drop out."""
        found: dict[tuple[Any, str], Ranks] = defaultdict(dict)
        last_chunk = end = 0
        for (tp, stage, ep), file in files.items():
            for turn, chunk in enumerate(_chunks(file)):
                number = turn * stages + stage
                last_chunk, end = max(last_chunk, number), number if _FINAL_NORM in chunk else end
                for name, stored in chunk.items():
                    layer = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name)
                    key = ((number, int(layer[1])), layer[2]) if layer else (None, name)
                    found[key].setdefault((tp, ep), stored.detach())
        if end != last_chunk or (None, _FINAL_NORM) not in found:
            raise self._error("its last pipeline stage is missing, or it was saved for DualPipe")
        numbers = {slot: number for number, slot in enumerate(sorted({slot for slot, _ in found if slot}))}
        if len(numbers) != self._shape.layers:
            raise self._error(f"it has {len(numbers)} layers, and the model has {self._shape.layers}")
        return {(numbers.get(slot), name): ranks for (slot, name), ranks in found.items()}

    def _add(self, key: tuple[int | None, str], ranks: Ranks) -> None:
        layer, name = key
        prefix = "" if layer is None else f"model.layers.{layer}."
        table = ENDS if layer is None else self._shape.tensors() | self._shape.foreign_tensors()
        expert = re.fullmatch(r"mlp\.experts\.(?:weight|local_experts\.\d+\.linear_fc)([12]).*", name)
        if name == _VALUE_BIAS:
            if (bias := float(ranks[min(ranks)].sum())) and VALUE_HEAD in self._wanted:
                notice = f"The value head has no bias here, so every value is {-bias:+.4g} from before."
                self.notices.append(notice)
        elif expert and (mapping := table.get(f"mlp.experts.local_experts.{{}}.linear_fc{expert[1]}.weight")):
            for number, pieces in self._experts(name, ranks, mapping):
                self._split([prefix + part.format(number) for part in mapping.parts], mapping, pieces)
        elif name in table:
            by_tp = {tp: piece for (tp, _), piece in sorted(ranks.items(), reverse=True)}
            mapping = table[name]
            self._split([prefix + part for part in mapping.parts], mapping, self._across_tp(name, by_tp))
        else:
            raise self._error(f"it holds {name}, which a {self._shape.model_type} model has no place for")

    def _across_tp(self, name: str, pieces: Mapping[int, Tensor]) -> Pieces:
        if len(pieces) != self._tp or len({piece.shape for piece in pieces.values()}) != 1:
            raise self._error(f"a tensor-parallel rank's part of {name} is missing")
        return [pieces[tp] for tp in range(self._tp)]

    def _experts(self, name: str, ranks: Ranks, mapping: WeightMapping) -> Iterator[tuple[int, Pieces]]:
        """The experts that this tensor of each rank stands for, by their number in the model."""
        model, shape = self._shape, ranks[min(ranks)].shape
        units = shape[0] * shape[1] // (model.hidden * len(mapping.parts))
        ffn, local = model.expert_ffn, re.search(r"local_experts\.(\d+)", name)
        # At an expert TP of 1, tensor-parallel ranks repeat each other's experts, and some write no file.
        repeats = units * (self._local_experts or 1) * self._ep == model.experts * ffn
        # Only in a grouped weight do a few whole experts look like many split ones.
        whole = units == ffn if local else repeats or self._whole_experts
        spread = whole and not repeats
        holders: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for (tp, ep), piece in ranks.items():
            holders[ep * self._tp + tp if spread else ep][tp] = piece
        count = model.experts // (self._ep * (self._tp if spread else 1))
        if units * (self._local_experts or 1) * (1 if whole else self._tp) != count * ffn:
            raise self._error(f"its ranks' {name} do not add up to {model.experts} experts")
        for holder, by_tp in holders.items():
            pieces = [by_tp[min(by_tp)]] if whole else self._across_tp(name, by_tp)
            if local:
                yield holder * count + int(local[1]), pieces
            else:
                grouped = [_ungrouped(piece, mapping, count) for piece in pieces]
                yield from enumerate(zip(*grouped, strict=True), holder * count)

    def _split(self, names: Sequence[str], mapping: WeightMapping, pieces: Pieces) -> None:
        """Undoes the stacking of `names` within each piece."""
        if names[0] not in self._wanted:  # the source decides whether that is harmless
            self.shapes[names[0]] = pieces[0].shape
            return
        wanted = [self._wanted[name] for name in names]
        rows = sum(shape[0] for shape in wanted)
        # Back ends differ in which small projections they split, so the shape decides.
        dim = COLUMNS if pieces[0].shape[1:] != wanted[0][1:] else ROWS
        is_vocabulary = names[0] in ("model.embed_tokens.weight", "lm_head.weight")
        if dim == ROWS and pieces[0].shape[0] == rows and not (is_vocabulary and len(pieces) > 1):
            pieces = pieces[:1]
        whole = list(pieces[0].shape)
        whole[dim] *= len(pieces)
        if whole[1:] != list(wanted[0][1:]) or (whole[0] < rows if is_vocabulary else whole[0] != rows):
            needed = [rows, *wanted[0][1:]]
            raise self._error(f"{' + '.join(names)} has shape {whole}, but the model needs {needed}")
        rounds = self._shape.kv_heads // len(pieces) if mapping.per_kv_head else 1
        if not rounds:
            raise self._error("it splits KV heads over ranks")
        sizes = [shape[0] // len(pieces) // rounds for shape in wanted]
        blocks = [block for piece in pieces for block in piece.tensor_split(rounds)]
        for number, name in enumerate(names):
            parts = [block.split(sizes)[number] for block in blocks] if len(names) > 1 else pieces
            self._tensors[name], self.shapes[name] = (dim, parts), wanted[number]

    def _error(self, problem: str) -> UserError:
        return UserError(
            f"Cannot load {self._folder}: {problem}. Check that it was copied whole, and that `model` and "
            "tokenizer_name_or_path describe this model."
        )


def _chunks(file: Mapping[Any, Any]) -> list[dict[str, Tensor]]:
    """A rank's virtual-pipeline chunks, in order, under our names."""
    count = sum(bool(re.fullmatch(r"model\d+", str(key))) for key in file)
    states = [file.get(f"model{number}") for number in range(count)] or [file.get("model")]
    return [
        {
            _renamed(str(name)): value
            for name, value in (state.items() if isinstance(state, dict) else ())
            if isinstance(value, Tensor) and value.dtype in _DTYPES and not _NOT_WEIGHTS.search(str(name))
        }
        for state in states
    ]


def _renamed(name: str) -> str:
    for pattern, ours in _RENAMED.items():
        name = re.sub(pattern, ours, name)
    return name


def _ungrouped(piece: Tensor, mapping: WeightMapping, count: int) -> Tensor:
    """A grouped weight holds each expert's matrix transposed, one after another, whatever its shape says."""
    rows, columns = piece.shape
    return piece.reshape((count, rows, -1) if mapping.split == ROWS else (count, -1, columns)).mT
