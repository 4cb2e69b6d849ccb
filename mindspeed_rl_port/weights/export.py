"""The files that describe a model, and a checkpoint as a Hugging Face folder."""

import copy
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from mindspeed_rl_port.config.schema.role import ROLES, RoleConfig
from mindspeed_rl_port.config.schema.values import as_list
from mindspeed_rl_port.errors import RunError, write_failure
from mindspeed_rl_port.families import family_of, text_fields
from mindspeed_rl_port.models.architecture import MTP_LAYERS
from mindspeed_rl_port.models.settings import training_dtype
from mindspeed_rl_port.storage.adapter_folder import model_config
from mindspeed_rl_port.weights.locations import description_folder, read_json
from mindspeed_rl_port.weights.stored_form import CARRIED, StoredForm
from mindspeed_rl_port.weights.tokenizer_files import SETTINGS, as_json, for_older_readers
from mindspeed_rl_port.weights.torch_dist import METADATA, ShardedFiles

_SHARDED_FILES = shutil.ignore_patterns(METADATA, "metadata.json", "common.pt", "*.distcp", CARRIED)


def generation_settings(actor: RoleConfig, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """The actor's generation_config.json, with all of the run's stop tokens as its `eos_token_id`.

    Models name those in up to three places, and a template may have changed the tokenizer's.
    """
    folder = description_folder(actor)
    own, model = (read_json(file) or {} for file in (folder / "generation_config.json", model_config(folder)))
    model = text_fields(model)
    named = (own.get("eos_token_id"), model.get("eos_token_id"), tokenizer.eos_token_id)
    stops = {token for ids in named for token in as_list(ids) if token is not None}
    own.pop("_from_model_config", None)  # it lets transformers prefer config.json
    special = {key: model[key] for key in ("bos_token_id", "pad_token_id") if model.get(key) is not None}
    return (own or special) | {"eos_token_id": sorted(stops)}


def write_description(
    name: str,
    role: RoleConfig,
    architecture: PreTrainedConfig,
    form: StoredForm,
    tokenizer_files: Mapping[str, bytes],
    generation: Mapping[str, Any],
    folder: Path,
) -> None:
    """All of a Hugging Face folder but the weights, so that a checkpoint needs nothing outside itself."""
    write_config(name, training_dtype(role), architecture, form, folder)
    form.keep_in(folder)
    write_files(tokenizer_files, folder)
    if name == "actor":
        (folder / "generation_config.json").write_bytes(as_json(dict(generation)))


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(content)


def write_config(
    name: str, dtype: torch.dtype, architecture: PreTrainedConfig, form: StoredForm, folder: Path
) -> None:
    write_files(form.processor_files, folder)
    if form.outer_config:
        fields = _as_trained(form.outer_config, dtype, architecture)
        fields["text_config"] = _as_trained(fields["text_config"], dtype, architecture)
        (folder / "config.json").write_bytes(as_json(fields))
        return
    architecture = copy.deepcopy(architecture)
    architecture.dtype = dtype
    family = family_of(architecture.model_type)
    model_class = family.model_class
    if ROLES[name].head == "value":
        model_class, architecture.num_labels = family.classifier_class(), 1
    architecture.architectures = [model_class]
    if hasattr(architecture, MTP_LAYERS):
        setattr(architecture, MTP_LAYERS, 0)
    architecture.save_pretrained(folder)
    _add_older_spellings(folder / "config.json")


def _as_trained(fields: Mapping[str, Any], dtype: torch.dtype, text: PreTrainedConfig) -> dict[str, Any]:
    kept = {name: value for name, value in fields.items() if name not in ("quantization_config", "auto_map")}
    dtypes = dict.fromkeys({"dtype", *fields.keys() & {"torch_dtype"}}, str(dtype).removeprefix("torch."))
    return kept | dtypes | {"tie_word_embeddings": text.tie_word_embeddings}


def _add_older_spellings(file: Path) -> None:
    """transformers 4 ignores the newer names, and would silently take its default RoPE and expert count."""
    fields = json.loads(file.read_bytes())
    scaling = dict(fields["rope_parameters"])
    fields |= {"rope_theta": scaling.pop("rope_theta"), "torch_dtype": fields["dtype"]}
    if scaling["rope_type"] != "default":
        fields["rope_scaling"] = scaling
    if "num_local_experts" in fields:
        fields["num_experts"] = fields["num_local_experts"]
    file.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")


def export(role_folder: Path, target: Path) -> None:
    """In training precision, a file at a time."""
    files = ShardedFiles(role_folder)
    fields = read_json(role_folder / "config.json") or {}
    family = family_of(fields.get("model_type"), str(role_folder / "config.json"))
    dtype = torch.bfloat16 if fields.get("dtype") == "bfloat16" else torch.float32
    with writing_export(target):
        StoredForm(family, role_folder).write_model(
            files.shapes, partial(files.read, index=()), dtype, target
        )
        shutil.copytree(role_folder, target, ignore=_SHARDED_FILES, dirs_exist_ok=True)
        stored = read_json(target / SETTINGS) or {}
        if (settings := for_older_readers(stored)) != stored:  # in a checkpoint of an earlier release
            (target / SETTINGS).write_bytes(as_json(settings))


@contextmanager
def writing_export(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        # copytree lists every file's failure. The first will do.
        cause = OSError(error.args[0][0][-1]) if isinstance(error, shutil.Error) else error
        raise RunError(
            f"Cannot write the weights to {target.parent}: {write_failure(cause)}. The checkpoint is whole."
        ) from error
