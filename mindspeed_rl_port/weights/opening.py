"""Opens what a role's `load` names: a model, or an adapter with its base."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mindspeed_rl_port.config.schema.role import ROLES, LoraConfig, RoleConfig
from mindspeed_rl_port.config.schema.run import RunConfig
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.models.architecture import VALUE_HEAD, read_architecture, tensor_shapes
from mindspeed_rl_port.models.shards import Reader
from mindspeed_rl_port.storage.adapter_folder import (
    is_adapter,
    read_base_record,
)
from mindspeed_rl_port.storage.checkpoints import refusing_damage
from mindspeed_rl_port.weights.adapter import EMBEDDING, HEAD
from mindspeed_rl_port.weights.adapter_start import AdapterStart
from mindspeed_rl_port.weights.locations import SMALL_FILES, base_location, lasting_location, locate
from mindspeed_rl_port.weights.source import LoadedAdapter, WeightSource
from mindspeed_rl_port.weights.stored_model import describe_stored, notices_on_runs, open_model
from mindspeed_rl_port.weights.torch_dist import METADATA, open_checked


def describe(name: str, role: RoleConfig) -> tuple[dict[str, Any], list[str]]:
    """The fields of a role's config.json, or of the `model` block that stands in for it, and warnings."""
    fields, warnings = describe_stored(name, role)
    if is_adapter(locate(role.load, SMALL_FILES)) and _loaded_adapter(name, role, fields).unties:
        fields |= {"tie_word_embeddings": False}
    return fields, warnings


def open_source(name: str, role: RoleConfig, fields: Mapping[str, Any], run: RunConfig) -> WeightSource:
    if is_adapter(locate(role.load, SMALL_FILES)):
        return _open_with_adapter(name, role, fields, run)
    source = open_model(name, role, fields, run)
    if role.lora_base_model:
        source.notices.append(f"lora_base_model has no effect, since {role.load} is not an adapter.")
    return source


def _loaded_adapter(name: str, role: RoleConfig, base_fields: Mapping[str, Any]) -> LoadedAdapter:
    config, value_head = read_architecture(base_fields, role.load), ROLES[name].head == "value"
    shapes = tensor_shapes(config, value_head)
    loaded = LoadedAdapter(
        lasting_location(role.load), shapes | {HEAD: shapes[EMBEDDING]}, not role.has_adapters, False
    )
    with refusing_damage():
        return loaded._replace(
            unties=config.tie_word_embeddings and not value_head and loaded.open().unties()
        )


def _open_with_adapter(
    name: str, role: RoleConfig, fields: Mapping[str, Any], run: RunConfig
) -> WeightSource:
    """A role with LoRA trains on from the adapter. Any other gets it merged into the base."""
    base_fields, spec = describe_stored(name, role)[0], ROLES[name]
    loaded = _loaded_adapter(name, role, base_fields)
    with refusing_damage():
        if ((adapter := loaded.open()).folder / METADATA).exists():
            open_checked(adapter.folder)
    record, base = read_base_record(adapter.folder), base_location(adapter.folder, role)
    is_random = record is not None and record.random_seed is not None
    as_trained = {"load": base, "tokenizer_name_or_path": base if is_random else ""}
    base_role = role.with_keys(**as_trained, **(record.role_keys if record else {}))
    base_run = run.replace(seed=record.random_seed) if record and is_random else run
    source = open_model(name, base_role, base_fields, base_run, has_head=VALUE_HEAD in adapter.replaced)
    shapes = {tensor: loaded.shapes[tensor] for tensor in (*source.shapes, *[HEAD] * loaded.unties)}
    config = read_architecture(fields, role.load)
    notices = [*source.notices, *notices_on_runs(role, run, adapter.folder)]
    source = replace(source, fields=fields, config=config, shapes=shapes, loaded=loaded, notices=notices)
    if record and record.fingerprint != source.fingerprint():
        problem = (
            f"{base} has other weights than the base that the adapter in {adapter.folder} was trained on"
        )
        if not role.lora_base_model:
            raise UserError(
                f"{problem}. Name that model in lora_base_model, beside load, or with --base in "
                "`msrl export`. To use the changed one, name it there."
            )
        notices.append(f"Warning: {problem}.")
    if role.has_adapters:
        start = AdapterStart(adapter, shape_of(fields), role.lora, run.seed)
        notices += start.check(spec.section, spec.head == "value")
        return replace(source, adapter=partial(_starting_adapters, loaded, fields, role.lora, run.seed))
    notices.append(f"The {name} is {base}, with the adapter in {adapter.folder} merged into it.")
    if role.bf16 and (warning := source.rounding_warning()):
        unmerged = "lora_target_modules and lora_r, so that it is not merged, or " * (name == "actor")
        notices.append(f"{warning} To keep all of it, set {unmerged}{spec.section}.bf16=false.")
    return source


def _starting_adapters(
    loaded: LoadedAdapter, fields: Mapping[str, Any], lora: LoraConfig, seed: int
) -> Reader:
    return AdapterStart(loaded.open(), shape_of(fields), lora, seed).read
