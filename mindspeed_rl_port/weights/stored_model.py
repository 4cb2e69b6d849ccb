"""Checks a model's stored weights against its architecture, before a worker starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from mindspeed_rl_port.config.mindspeed import model_blocks
from mindspeed_rl_port.config.schema.role import ROLES, RoleConfig
from mindspeed_rl_port.config.schema.run import RunConfig
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import family_of, text_fields
from mindspeed_rl_port.models.architecture import MTP_LAYERS, VALUE_HEAD, read_architecture, tensor_shapes
from mindspeed_rl_port.storage.adapter_folder import (
    ADAPTER_CONFIG,
    model_config,
)
from mindspeed_rl_port.storage.checkpoints import STATE, list_checkpoints, refusing_damage
from mindspeed_rl_port.storage.ownership import exported_iteration
from mindspeed_rl_port.weights.locations import (
    SMALL_FILES,
    WEIGHT_FILES,
    NotAtHandError,
    description_folder,
    locate,
    newest_weights,
    pin_model,
    read_json,
)
from mindspeed_rl_port.weights.per_rank import PerRankFiles, is_per_rank, iteration_folder
from mindspeed_rl_port.weights.safetensors import WeightFiles
from mindspeed_rl_port.weights.source import WeightSource
from mindspeed_rl_port.weights.torch_dist import METADATA, open_checked


def describe_stored(name: str, role: RoleConfig) -> tuple[dict[str, Any], list[str]]:
    folder = description_folder(role)
    if fields := read_json(model_config(folder)):
        try:
            read_architecture(fields, str(model_config(folder)))
            return text_fields(fields), model_blocks.compare_with_block(role, fields)
        except UserError:
            # A tokenizer may come from a model of another size, and then the block describes the weights.
            if not model_blocks.has_block(role) or folder == locate(role.load, SMALL_FILES):
                raise
    if fields := model_blocks.hf_config_from_block(role):
        return fields, []
    raise NotAtHandError(
        f"{ROLES[name].section}.load: {folder} has no config.json. "
        "Give a Hugging Face folder, or describe the model in a `model` block."
    )


def open_model(
    name: str, role: RoleConfig, fields: Mapping[str, Any], run: RunConfig, has_head: bool = False
) -> WeightSource:
    """`has_head` says that an adapter brings the value head."""
    location = pin_model(role.load)
    folder = locate(location, WEIGHT_FILES + SMALL_FILES)
    place = f"{ROLES[name].section}.load ({folder})"
    config = read_architecture(fields, place)
    value_head, trained = ROLES[name].head == "value", ROLES[name].trained
    shapes, family = tensor_shapes(config, value_head), family_of(config.model_type)
    checkpoint = folder if (folder / METADATA).exists() else None
    with refusing_damage():
        stored = (open_checked(folder) if checkpoint else WeightFiles(folder, family=family)).shapes
    drawn, notices, per_rank = {}, [], None
    if not stored and is_per_rank(folder):
        iteration = run.refer_model_iter if name == "ref" and role.load == run.ref_model else None
        per_rank = iteration_folder(folder, iteration), role.layout.moe_tp_extend_ep
        files = PerRankFiles(*per_rank, config, shapes)
        stored, notices = files.shapes, files.notices
    if not stored:
        patterns = ("config.json", "*.bin", "*.safetensors", "*.pt", "iter_*")
        others = [path for pattern in patterns for path in folder.glob(pattern)]
        if others or role.load != role.tokenizer_name_or_path or (value_head and not trained):
            raise NotAtHandError(
                f"{place} has no model.safetensors or model.safetensors.index.json. "
                "Save the weights in that form."
            )
        drawn = dict.fromkeys(shapes, role.init_method_std)
        notices.append(f"{folder} holds a tokenizer only, so the {name} starts from RANDOM weights.")
    if value_head and VALUE_HEAD not in stored:
        if not (trained or has_head):
            raise UserError(
                f"{place} has no {VALUE_HEAD}. "
                "A reward model is a sequence-classification checkpoint with one label."
            )
        drawn[VALUE_HEAD] = 1 / (config.hidden_size + 1)

    for tensor, shape in shapes.items():
        if tensor not in drawn and stored.get(tensor) != shape:
            found = f"has shape {list(stored[tensor])}" if tensor in stored else "is missing"
            raise UserError(f"{place}: {tensor} {found}, but the architecture needs {list(shape)}.")
    if config.tie_word_embeddings and "lm_head.weight" in stored and not (checkpoint or per_rank):
        _check_tied(WeightFiles(folder, family=family), place)
    notices += _check_leftovers(stored.keys() - shapes.keys(), config, place)
    notices += notices_on_runs(role, run, folder)
    for file in (
        *folder.glob(ADAPTER_CONFIG),
        *folder.glob(f"lora_adapter/{ADAPTER_CONFIG}"),
    ):  # verl's place
        notices.append(
            f"{folder} holds a model, which is loaded as it is. To apply the adapter of {file}, load a "
            "folder that holds only the adapter."
        )
    return WeightSource(location, fields, config, shapes, drawn, run.seed, notices, checkpoint, per_rank)


def notices_on_runs(role: RoleConfig, run: RunConfig, folder: Path) -> list[str]:
    if (folder.parent / STATE).exists() and (folder / METADATA).exists():
        return [
            f"The weights in {role.load} are those of {folder}. Resuming needs them, and their own run may "
            "prune them if it goes on. `msrl export` makes a lasting copy to load instead."
        ]
    is_own = folder.resolve() == Path(run.save).expanduser().resolve()
    if not is_own and (list_checkpoints(folder)[0] or exported_iteration(folder) is not None):
        return [
            f"{folder} holds both a model and a run. Loading it gives that model, WITHOUT the run's "
            f"training. For the trained weights, load {newest_weights(folder)}."
        ]
    return []


def _check_tied(files: WeightFiles, place: str) -> None:
    """transformers would untie two that differ. Any training of the head changes its first rows."""
    names = ("lm_head.weight", "model.embed_tokens.weight")
    if not torch.equal(*(files.read(name, (slice(0, 64),)).float() for name in names)):
        raise UserError(
            f"{place}: tie_word_embeddings is true, but {names[0]} differs from {names[1]}. "
            "Set it to false in config.json."
        )


def _check_leftovers(names: set[str], config: PreTrainedConfig, place: str) -> list[str]:
    """Leaving out a tensor that the model was trained with would silently change it."""
    first, extra = config.num_hidden_layers, getattr(config, MTP_LAYERS, None) or 0
    extra_layers = tuple(f"model.layers.{first + i}." for i in range(extra))
    harmless = ("lm_head.weight", "rotary_emb.inv_freq", "_scale_inv")
    if unknown := sorted(n for n in names if not n.startswith(extra_layers) and not n.endswith(harmless)):
        raise UserError(
            f"{place} holds {unknown[0]}, which this {config.model_type} architecture has no place for."
        )
    if any(name.startswith(extra_layers) for name in names):
        return [f"{place}: the multi-token-prediction layer is skipped, and is not exported."]
    return []
