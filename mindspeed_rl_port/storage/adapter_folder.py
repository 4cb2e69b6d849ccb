"""What describes a LoRA adapter in its folder: PEFT's config, and our record of its base."""

import json
import math
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from mindspeed_rl_port.config.files import reading
from mindspeed_rl_port.errors import UserError, show

ADAPTER_CONFIG = "adapter_config.json"
BASE_RECORD, BASE_CONFIG = "base_model.json", "base_config.json"  # ours. The second is the base's config.json
FORMAT = 1
# These say how an adapter was made or is run. Any other field that is set may change what it computes.
_IDLE_FIELDS = """
    auto_mapping bias ensure_weight_tying eva_config fan_in_fan_out inference_mode layers_pattern lora_dropout
    megatron_core modules_to_save peft_version qalora_group_size runtime_config task_type"""
# The others, such as PiSSA's, take a part out of the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = "Merge it with PEFT's merge_and_unload(), and load the model that this gives."


class PeftConfig(BaseModel):
    """`bias` and `modules_to_save` need no reading, since they show as whole tensors in the weights' file."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] | None = None
    target_parameters: list[str] | None = None
    layers_to_transform: list[int] | int | None = None

    def rank_and_scale(self, key: str) -> tuple[int, float]:
        """Of a module, or of a parameter that is adapted by itself."""

        def look_up(values: dict[re.Pattern[str], Any] | None, default: Any) -> Any:
            found = (v for end, v in (values or {}).items() if re.fullmatch(rf"(.*\.)?({end.pattern})", key))
            return next(found, default)

        rank, alpha = look_up(self.rank_pattern, self.r), look_up(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_weight(self, module: str) -> bool:
        return _matches(self.target_parameters, f"{module}.weight")

    def field_against(self, module: str) -> str | None:
        """The field for which PEFT would leave a module without its stored adapter."""
        layers, layer = self.layers_to_transform, re.search(r"\.layers\.(\d+)\.", module)
        layers = [layers] if isinstance(layers, int) else layers
        if self.targets_weight(module):
            return None
        if _matches(self.exclude_modules, module):
            return "exclude_modules"
        if not _matches(self.target_modules, module):
            return "target_modules"
        return "layers_to_transform" if layers and layer and int(layer[1]) not in layers else None


class BaseRecord(BaseModel):
    """How to tell an adapter's base from another model, and to read it as the run did."""

    format: int = FORMAT
    fingerprint: str
    random_seed: int | None  # of a base that holds a tokenizer only
    role_keys: dict[str, Any]


def _matches(targets: list[str] | re.Pattern[str] | None, name: str) -> bool:
    if isinstance(targets, re.Pattern):
        return targets.pattern == "all-linear" or bool(targets.fullmatch(name))
    return any(f".{name}".endswith(f".{target}") for target in targets or ())


def is_adapter(folder: Path) -> bool:
    """A folder that has a model's weights too stands for that model."""
    return (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob("model*.safetensors*"))


def model_config(folder: Path) -> Path:
    """A model's config.json, or the copy that an adapter of ours has of its base's."""
    return folder / (BASE_CONFIG if is_adapter(folder) else "config.json")


def read_peft_config(folder: Path) -> PeftConfig:
    """Refuses, by name, a field that we would get wrong."""
    file = folder / ADAPTER_CONFIG
    with reading(file):
        config = PeftConfig.model_validate(json.loads(file.read_bytes()))
    if config.peft_type != "LORA":
        raise UserError(f"{file}: peft_type is {config.peft_type}, and only LORA is supported. {_MERGE}")
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise UserError(
            f"{file}: init_lora_weights={config.init_lora_weights} is not supported, since such an adapter "
            "may belong to a changed base. Save it as plain LoRA, with PEFT's "
            f"path_initial_model_for_weight_conversion. Or else: {_MERGE}"
        )
    for field, value in (config.model_extra or {}).items():
        if value and field not in _IDLE_FIELDS.split():
            remove = "If the field is only a note, remove it."
            raise UserError(f"{file}: {field}={show(value)} is not supported. {_MERGE} {remove}")
    if not config.lora_alpha:
        raise UserError(
            f"{file}: lora_alpha is 0, so the adapter would change nothing. Set the value that it was "
            "trained with."
        )
    return config


def read_base_record(folder: Path) -> BaseRecord | None:
    """None for an adapter that another program wrote."""
    if not (file := folder / BASE_RECORD).exists():
        return None
    with reading(file):
        record = BaseRecord.model_validate(json.loads(file.read_bytes()))
    if record.format > FORMAT:
        raise UserError(f"{folder} was written by a newer release. Upgrade to read it.")
    return record


def stated_base(folder: Path) -> str:
    """The folder or hub id that an adapter's config names, if any."""
    config = read_peft_config(folder)
    base = config.base_model_name_or_path or ""
    return f"{base}@{config.revision}" if base and config.revision and not Path(base).is_dir() else base
