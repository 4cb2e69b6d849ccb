"""Writes a LoRA adapter as PEFT's folder, and merged into its base as a Hugging Face folder."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.config.schema.run import RunConfig
from mindspeed_rl_port.errors import Note
from mindspeed_rl_port.families import shape_of, text_fields
from mindspeed_rl_port.families.lora import ALL_LINEAR, adapter_shapes
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.models.architecture import VALUE_HEAD
from mindspeed_rl_port.storage.adapter_folder import (
    ADAPTER_CONFIG,
    BASE_CONFIG,
    BASE_RECORD,
    BaseRecord,
    read_base_record,
)
from mindspeed_rl_port.weights.adapter import EMBEDDING, PEFT_PREFIX, SAFETENSORS, open_tensors
from mindspeed_rl_port.weights.export import write_config, write_files, writing_export
from mindspeed_rl_port.weights.locations import (
    SMALL_FILES,
    description_folder,
    lasting_location,
    locate,
    locate_adapter,
    read_json,
)
from mindspeed_rl_port.weights.opening import describe, open_source
from mindspeed_rl_port.weights.safetensors import nested_name
from mindspeed_rl_port.weights.source import WeightSource
from mindspeed_rl_port.weights.tokenizer import tokenizer_location
from mindspeed_rl_port.weights.tokenizer_files import as_json, stored_tokenizer_files

_GENERATION = "generation_config.json"
# PEFT wraps the experts' module once for each stacked weight, the second time around the first.
_WRAPPERS = {"gate_up_proj": ".base_layer", "down_proj": ""}
# PEFT then builds the base with its vision tower, as vLLM does, and the adapter has that model's names.
_WITH_TOWER = {
    "task_type": None,
    "auto_mapping": {"base_model_class": "AutoModelForImageTextToText", "parent_library": "transformers"},
}
_RECORDED_KEYS = ("bf16", "init_method_std", "moe_tp_extend_ep", "lora_target_modules")


def describe_adapter(role: RoleConfig, source: WeightSource) -> dict[str, bytes]:
    """The files that make a role's folder in a checkpoint an adapter of its base."""
    lora, shape = role.lora, shape_of(source.fields)
    own = _with_whole_experts(adapter_shapes(shape, lora.lora_target_modules, lora.lora_r), source.fields)
    stacked = {name for name in own if shape.exports_stacked and ".experts." in name}
    has_head = VALUE_HEAD in source.shapes
    alpha = int(lora.lora_alpha) if lora.lora_alpha.is_integer() else lora.lora_alpha
    names_experts = not shape.peft_finds_experts and any(".experts." in name for name in own)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if has_head else "CAUSAL_LM",
        **_naming(source.location),
        "r": lora.lora_r,
        "lora_alpha": alpha,
        "target_modules": _targets(own.keys() - stacked, adapter_shapes(shape, [ALL_LINEAR], lora.lora_r)),
        **(_expert_targets(shape, alpha, lora.lora_r) if names_experts else {}),
        "modules_to_save": ["score"] if has_head else None,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    base = (shape.nested_in and read_json(locate(source.location, SMALL_FILES) / "config.json")) or {}
    # vLLM would silently pass over the text model's names. But only under those does PEFT read experts.
    if text_fields(base) != base and not (has_head or names_experts):
        config |= _WITH_TOWER
    role_keys = {key: role.value_of(key) for key in _RECORDED_KEYS}
    # The base of a loaded adapter is read with that adapter's keys, which may not be this role's.
    if source.per_rank:
        role_keys["moe_tp_extend_ep"] = source.per_rank[1]
    if EMBEDDING in source.drawn:
        role_keys["init_method_std"] = source.drawn[EMBEDDING]
    record = BaseRecord(
        fingerprint=source.fingerprint(),
        random_seed=source.seed if source.drawn.keys() - {VALUE_HEAD} else None,
        role_keys=role_keys,
    )
    files = {ADAPTER_CONFIG: config, BASE_RECORD: record.model_dump(), BASE_CONFIG: dict(source.fields)}
    return {file: as_json(fields) for file, fields in files.items()}


def export_adapter(role_folder: Path, target: Path, base: str = "") -> None:
    """From a checkpoint, in fp32. `base` takes the place of the one that it names."""
    shapes, read = open_tensors(role_folder)
    fields = read_json(role_folder / BASE_CONFIG) or {}
    config = read_json(role_folder / ADAPTER_CONFIG) or {}
    stored_name = nested_name if config.get("auto_mapping") else str
    tensors = {
        PEFT_PREFIX + stored_name(name): read(name).float() if name in shapes else torch.zeros(shape)
        for name, shape in _with_whole_experts(shapes, fields).items()
    }
    if shape_of(fields).exports_stacked:
        tensors = _with_stacked_experts(tensors)
    names = (ADAPTER_CONFIG, BASE_RECORD, BASE_CONFIG, _GENERATION)
    files = stored_tokenizer_files(role_folder) | _read_files(role_folder, names)
    if base:
        files[ADAPTER_CONFIG] = as_json(config | _naming(base))
    with writing_export(target):
        save_file(tensors, target / SAFETENSORS, metadata={"format": "pt"})
        write_files(files, target)


def open_on_base(adapter: str, base: str, note: Note) -> tuple[str, RoleConfig, WeightSource]:
    """A role's name, keys and merged weights. A base that is missing or has changed is noticed here."""
    role = RoleConfig(load=adapter, tokenizer_name_or_path=adapter, lora_base_model=base, bf16=False)
    shapes, _ = open_tensors(locate_adapter(adapter))
    name = "critic" if any(tensor.endswith(VALUE_HEAD) for tensor in shapes) else "actor"
    source = open_source(name, role, describe(name, role)[0], RunConfig())
    for notice in source.notices:
        if notice.startswith("Warning"):
            note(notice)
    return name, role, source


def export_merged(adapter: str, target: Path, note: Note, base: str = "", float32: bool = False) -> None:
    """Each tensor is merged in fp32, and then takes the precision of training, or else of the base."""
    name, role, source = open_on_base(adapter, base, note)
    record = read_base_record(locate_adapter(adapter))
    bf16 = not float32 and (record.role_keys["bf16"] if record else source.config.dtype == torch.bfloat16)
    if bf16 and (warning := source.rounding_warning()):
        note(f"{warning} The adapter itself keeps all of it, and so does `msrl export --float32`.")
    files = stored_tokenizer_files(locate(tokenizer_location(role), (*SMALL_FILES, "*.py")))
    read, form = source.reader(), source.stored_form()
    with writing_export(target):
        dtype = torch.bfloat16 if bf16 else torch.float32
        form.write_model(source.shapes, lambda tensor: read(tensor, ()), dtype, target)
        write_config(name, dtype, source.config, form, target)
        write_files(files | _read_files(description_folder(role), [_GENERATION] * (name == "actor")), target)


def _naming(base: str) -> dict[str, str | None]:
    location = lasting_location(base)
    name, _, commit = (location, "", "") if Path(location).is_dir() else location.partition("@")
    return {"base_model_name_or_path": name, "revision": commit or None}


def _read_files(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def _with_whole_experts(
    shapes: Mapping[str, tuple[int, ...]], fields: Mapping[str, object]
) -> dict[str, tuple[int, ...]]:
    """vLLM needs adapters on all three of a routed expert's layers or on none, and PEFT on gate and up."""
    rank = next((shape[0] for name, shape in shapes.items() if ".experts." in name and "_A." in name), 0)
    layers = [f"experts.{name}_proj" for name in ("gate", "up", "gate_up", "down")]
    return {**(adapter_shapes(shape_of(fields), layers, rank) if rank else {}), **shapes}


def _expert_targets(shape: Shape, alpha: float, rank: int) -> dict[str, object]:
    """What PEFT derives for a family that it knows. It stacks a gate's and an up's factors, adding ranks."""
    parts = len(shape.stacks["gate_up_proj"].parts)
    return {
        "target_parameters": [f"mlp.experts.{kind}" for kind in _WRAPPERS],
        "rank_pattern": {"gate_up_proj": parts * rank},
        "alpha_pattern": {"gate_up_proj": parts * alpha},
    }


def _with_stacked_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PEFT knows no single expert where the files stack them. Its B alternates between the experts."""
    kept: dict[str, Tensor] = {}
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.+\.experts)\.(\d+)\.(\w+)(\.lora_.\.weight)", name):
            stacks[found[1] + _WRAPPERS[found[3]] + found[4]][int(found[2])] = tensor
        else:
            kept[name] = tensor
    for name, by_expert in stacks.items():
        factors = [by_expert[number] for number in range(len(by_expert))]
        kept[name] = torch.cat(factors) if ".lora_A." in name else torch.stack(factors, dim=2).flatten(1)
    return kept


def _targets(own: Iterable[str], possible: Iterable[str]) -> list[str]:
    """A layer's last name, unless that would also select one that has no adapter."""

    def kinds(names: Iterable[str]) -> set[tuple[str, str]]:
        paths = ([part for part in name.split(".")[:-2] if not part.isdecimal()] for name in names)
        return {(path[-2], path[-1]) for path in paths}

    ambiguous = {layer for _, layer in kinds(possible) - kinds(own)}
    return sorted({f"{parent}.{layer}" if layer in ambiguous else layer for parent, layer in kinds(own)})
