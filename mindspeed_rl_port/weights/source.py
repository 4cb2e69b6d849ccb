"""Where a role's first weights come from. Everything here is checked before a worker starts."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.config.mindspeed import model_blocks
from mindspeed_rl_port.config.schema.role import ROLES, LoraConfig, RoleConfig
from mindspeed_rl_port.config.schema.run import RunConfig
from mindspeed_rl_port.data import hub
from mindspeed_rl_port.errors import Note, UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.models.architecture import VALUE_HEAD, Shapes, read_architecture, tensor_shapes
from mindspeed_rl_port.models.shards import Reader
from mindspeed_rl_port.storage.adapter_folder import (
    ADAPTER_CONFIG,
    is_adapter,
    model_config,
    read_base_record,
    stated_base,
)
from mindspeed_rl_port.storage.checkpoints import STATE, find_checkpoint, list_checkpoints, refusing_damage
from mindspeed_rl_port.storage.ownership import exported_iteration
from mindspeed_rl_port.weights.adapter import EMBEDDING, HEAD, PICKLED, SAFETENSORS, Adapter
from mindspeed_rl_port.weights.adapter_start import AdapterStart
from mindspeed_rl_port.weights.per_rank import PerRankFiles, is_per_rank, iteration_folder
from mindspeed_rl_port.weights.safetensors import WeightFiles
from mindspeed_rl_port.weights.torch_dist import METADATA, ShardedFiles, open_checked

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
WEIGHT_FILES = ("model*.safetensors",)
_FINGERPRINT_ROWS = 8


class NotAtHandError(UserError):
    """A model's files are neither on disk nor on the hub."""


def locate(location: str, patterns: tuple[str, ...]) -> Path:
    """A Hugging Face folder, or a checkpoint's like it, from a path, a run folder or a hub id."""
    path = Path(location).expanduser().absolute()
    if path.is_dir():
        return path if (path / "config.json").exists() or is_per_rank(path) else _newest_weights(path)
    with _from_hub(location):
        folder = hub.download(location, "model", patterns)
        if is_adapter(folder):  # unless the repository has a model's weights too
            hub.download(location, "model", WEIGHT_FILES)
        return folder


def locate_adapter(location: str) -> Path:
    folder = locate(location, (*SMALL_FILES, SAFETENSORS))
    return folder if (folder / SAFETENSORS).exists() else locate(location, (*SMALL_FILES, PICKLED))


def base_location(adapter: Path, role: RoleConfig) -> str:
    """The model that an adapter belongs to: the one that the user names, or else the one that it names."""
    fix = "Name its folder or hub id in lora_base_model, beside load, or with --base in `msrl export`."
    if not (base := role.lora_base_model or stated_base(adapter)):
        raise UserError(f"{adapter / ADAPTER_CONFIG} names no base model. {fix}")
    try:
        folder = locate(base, SMALL_FILES)
    except NotAtHandError as error:
        raise NotAtHandError(
            f"The base model of the adapter in {adapter} is missing: {error} {fix}"
        ) from error
    if is_adapter(folder):
        raise UserError(
            f"The base of the adapter in {adapter} is {base}, which is an adapter too. Merge that one with "
            "`msrl export`, and name the result in lora_base_model."
        )
    return base


def lasting_location(location: str) -> str:
    """A hub id with its commit, or the very folder that a path stands for now."""
    pinned = pin_model(location)
    return str(locate(pinned, SMALL_FILES)) if Path(pinned).expanduser().is_dir() else pinned


def pin_model(location: str, note: Note = lambda text: None) -> str:
    """A hub id with its commit, which means the same files to every process. A folder stays as it is."""
    if Path(location).expanduser().is_dir():
        return location
    with _from_hub(location):
        return hub.pin(location, "model", note)


@contextmanager
def _from_hub(location: str) -> Iterator[None]:
    if not hub.REPOSITORY.fullmatch(location):
        raise NotAtHandError(f"{location} is not a folder. Give a Hugging Face folder or a hub id.")
    try:
        yield
    except hub.HubError as error:
        message = f"{location} is not a folder, and not a model that the hub gives us ({error})."
        raise NotAtHandError(message) from error


def description_folder(role: RoleConfig) -> Path:
    """Where the model's config.json is. A per-rank checkpoint leaves that to the tokenizer's folder."""
    folder = locate(role.load, SMALL_FILES)
    if is_adapter(folder) and not model_config(folder).exists():
        folder = locate(base_location(folder, role), SMALL_FILES)
    if is_per_rank(folder) and not (folder / "config.json").exists():
        return locate(role.tokenizer_name_or_path, SMALL_FILES)
    return folder


def _newest_weights(path: Path) -> Path:
    checkpoint = find_checkpoint(path)
    if checkpoint and checkpoint.iteration != exported_iteration(path):
        return checkpoint.path / "actor"
    if read_base_record(path / "adapter") and is_adapter(path / "adapter"):  # hf/ has it only rounded
        return path / "adapter"
    return path / "hf" if (path / "hf" / "config.json").exists() else path


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return fields


class LoadedAdapter(NamedTuple):
    """The adapter that `load` names."""

    location: str
    shapes: Shapes  # that it may change
    merged: bool
    unties: bool  # the base has one tensor for its embedding and its head, and the adapted model has two

    def open(self) -> Adapter:
        return Adapter(locate_adapter(self.location), self.shapes)


@dataclass(frozen=True)
class WeightSource:
    location: str  # a hub id has its commit, so a node with a cache of its own fetches the same weights
    fields: Mapping[str, Any]  # its config.json, as it was written
    config: PreTrainedConfig
    shapes: Shapes
    drawn: Mapping[str, float]  # tensors that no file holds, with the deviation to draw them at
    seed: int
    notices: list[str]
    checkpoint: Path | None = None  # a role's folder in one of ours, which the weights then come from
    per_rank: tuple[Path, bool] | None = None  # a per-rank checkpoint, and the role's moe_tp_extend_ep
    adapter: Callable[[], Reader] | None = None  # opens the LoRA adapters that training goes on from
    loaded: LoadedAdapter | None = None  # with one, `location`, `checkpoint` and `per_rank` are its base's
    resumed: Path | None = None  # with LoRA, the role's folder in the checkpoint that the run goes on from

    @property
    def fp8_block(self) -> tuple[int, ...] | None:
        return tuple((self.fields.get("quantization_config") or {}).get("weight_block_size") or ()) or None

    def reader(self) -> Reader:
        base = self._base_reader()
        return self.loaded.open().over(base, self.loaded.merged) if self.loaded else base

    def rounding_warning(self) -> str | None:
        return self.loaded.open().rounding_warning(self._base_reader()) if self.loaded else None

    def fingerprint(self) -> str:
        """Of the base, from each kind of tensor, since a merged adapter may have changed only one kind."""
        kinds: dict[str, list[str]] = {}
        for name in sorted(name for name in self.shapes if name.startswith("model.")):
            kinds.setdefault(re.sub(r"\d+", "", name), []).append(name)
        digest, read = hashlib.sha256(), self._base_reader()
        for name in (names[at] for names in kinds.values() for at in (0, len(names) // 2, -1)):
            digest.update(read(name, (slice(0, _FINGERPRINT_ROWS),)).float().numpy().tobytes())
        return digest.hexdigest()[:32]

    def _base_reader(self) -> Reader:
        files: ShardedFiles | PerRankFiles | WeightFiles
        if self.checkpoint:
            files = ShardedFiles(self.checkpoint)
        elif self.per_rank:
            files = PerRankFiles(*self.per_rank, self.config, self.shapes)
        else:
            files = WeightFiles(locate(self.location, WEIGHT_FILES + SMALL_FILES), self.fp8_block)

        def read(name: str, index: tuple[slice, ...]) -> Tensor:
            name = EMBEDDING if name == HEAD and self.loaded and self.loaded.unties else name
            return self._draw(name)[index] if name in self.drawn else files.read(name, index)

        return read

    def _draw(self, name: str) -> Tensor:
        """Drawn whole from the seed and the name, so that every layout gets the same values."""
        shape = self.shapes[name]
        if len(shape) == 1:
            return torch.full(shape, float("norm" in name))
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
        return torch.randn(shape, generator=generator) * self.drawn[name]


def describe(name: str, role: RoleConfig) -> tuple[dict[str, Any], list[str]]:
    """The fields of a role's config.json, or of the `model` block that stands in for it, and warnings."""
    fields, warnings = _describe_stored(name, role)
    if is_adapter(locate(role.load, SMALL_FILES)) and _loaded_adapter(name, role, fields).unties:
        fields |= {"tie_word_embeddings": False}
    return fields, warnings


def _describe_stored(name: str, role: RoleConfig) -> tuple[dict[str, Any], list[str]]:
    folder = description_folder(role)
    if fields := read_json(model_config(folder)):
        try:
            read_architecture(fields, str(model_config(folder)))
            return fields, model_blocks.compare_with_block(role, fields)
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


def open_source(name: str, role: RoleConfig, fields: Mapping[str, Any], run: RunConfig) -> WeightSource:
    if is_adapter(locate(role.load, SMALL_FILES)):
        return _open_with_adapter(name, role, fields, run)
    source = _open_model(name, role, fields, run)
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
    base_fields, spec = _describe_stored(name, role)[0], ROLES[name]
    loaded = _loaded_adapter(name, role, base_fields)
    with refusing_damage():
        if ((adapter := loaded.open()).folder / METADATA).exists():
            open_checked(adapter.folder)
    record, base = read_base_record(adapter.folder), base_location(adapter.folder, role)
    is_random = record is not None and record.random_seed is not None
    as_trained = {"load": base, "tokenizer_name_or_path": base if is_random else ""}
    base_role = role.with_keys(**as_trained, **(record.role_keys if record else {}))
    base_run = run.replace(seed=record.random_seed) if record and is_random else run
    source = _open_model(name, base_role, base_fields, base_run, has_head=VALUE_HEAD in adapter.replaced)
    shapes = {tensor: loaded.shapes[tensor] for tensor in (*source.shapes, *[HEAD] * loaded.unties)}
    config = read_architecture(fields, role.load)
    notices = [*source.notices, *_notices_on_runs(role, run, adapter.folder)]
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


def _open_model(
    name: str, role: RoleConfig, fields: Mapping[str, Any], run: RunConfig, has_head: bool = False
) -> WeightSource:
    """`has_head` says that an adapter brings the value head."""
    location = pin_model(role.load)
    folder = locate(location, WEIGHT_FILES + SMALL_FILES)
    place = f"{ROLES[name].section}.load ({folder})"
    config = read_architecture(fields, place)
    value_head, trained = ROLES[name].head == "value", ROLES[name].trained
    shapes = tensor_shapes(config, value_head)
    checkpoint = folder if (folder / METADATA).exists() else None
    with refusing_damage():
        stored = (open_checked(folder) if checkpoint else WeightFiles(folder)).shapes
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
        _check_tied(WeightFiles(folder), place)
    notices += _check_leftovers(stored.keys() - shapes.keys(), config, place)
    notices += _notices_on_runs(role, run, folder)
    for file in (
        *folder.glob(ADAPTER_CONFIG),
        *folder.glob(f"lora_adapter/{ADAPTER_CONFIG}"),
    ):  # verl's place
        notices.append(
            f"{folder} holds a model, which is loaded as it is. To apply the adapter of {file}, load a "
            "folder that holds only the adapter."
        )
    return WeightSource(location, fields, config, shapes, drawn, run.seed, notices, checkpoint, per_rank)


def _notices_on_runs(role: RoleConfig, run: RunConfig, folder: Path) -> list[str]:
    if (folder.parent / STATE).exists() and (folder / METADATA).exists():
        return [
            f"The weights in {role.load} are those of {folder}. Resuming needs them, and their own run may "
            "prune them if it goes on. `msrl export` makes a lasting copy to load instead."
        ]
    is_own = folder.resolve() == Path(run.save).expanduser().resolve()
    if not is_own and (list_checkpoints(folder)[0] or exported_iteration(folder) is not None):
        return [
            f"{folder} holds both a model and a run. Loading it gives that model, WITHOUT the run's "
            f"training. For the trained weights, load {_newest_weights(folder)}."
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
    first = config.num_hidden_layers
    extra_layers = tuple(f"model.layers.{first + i}." for i in range(getattr(config, "num_mtp_layers", 0)))
    harmless = ("lm_head.weight", "rotary_emb.inv_freq", "_scale_inv")
    if unknown := sorted(n for n in names if not n.startswith(extra_layers) and not n.endswith(harmless)):
        raise UserError(
            f"{place} holds {unknown[0]}, which this {config.model_type} architecture has no place for."
        )
    if any(name.startswith(extra_layers) for name in names):
        return [f"{place}: the multi-token-prediction layer is skipped, and is not exported."]
    return []
