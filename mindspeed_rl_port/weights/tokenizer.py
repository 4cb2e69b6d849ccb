"""Opens a model's tokenizer, in the controller or on a rank."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import is_unknown_to_transformers
from mindspeed_rl_port.storage.adapter_folder import is_adapter
from mindspeed_rl_port.weights.locations import SMALL_FILES, base_location, locate, read_json


def load_tokenizer(config: Config) -> PreTrainedTokenizerBase:
    return open_tokenizer(tokenizer_location(config.actor), config.generate.trust_remote_code)


def tokenizer_location(role: RoleConfig) -> str:
    """An adapter that was saved without a tokenizer has its base's."""
    folder = locate(role.tokenizer_name_or_path, SMALL_FILES)
    if is_adapter(folder) and not _has_tokenizer(folder):
        return base_location(folder, role)
    return role.tokenizer_name_or_path


def _has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*")) or any(folder.glob("vocab.*"))


def open_tokenizer(location: str, trusted: bool) -> PreTrainedTokenizerBase:
    folder = locate(location, (*SMALL_FILES, "*.py") if trusted else SMALL_FILES)
    fix = "Set tokenizer_name_or_path to a folder or hub id that has one."
    # Given only a config.json, transformers makes up a tokenizer with an empty vocabulary.
    if not _has_tokenizer(folder):
        raise UserError(f"{location} has no tokenizer. {fix}")
    # Kimi's. Without its code, transformers would split text by another model's pattern.
    if not trusted and (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
        raise UserError(
            f"The tokenizer of {location} is Python code with a tiktoken.model. If you trust that code, set "
            "generate_config.trust_remote_code=true, and install tiktoken."
        )
    # transformers would fail on such a config.json, or run more of the repository's code to read it.
    config = (
        PreTrainedConfig() if is_unknown_to_transformers(read_json(folder / "config.json") or {}) else None
    )
    try:
        # vLLM installs mistral-common, whose tokenizer for Mistral's folders has no chat template or offsets.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trusted, config=config, mistral_format=False
        )
    except ImportError as error:
        raise UserError(
            f"Cannot load a tokenizer from {location}: {error}. Install what its code imports. If that is a "
            "name that transformers 5 has dropped, take a newer revision of the tokenizer."
        ) from error
    except Exception as error:  # each tokenizer back end raises its own types
        raise UserError(f"Cannot load a tokenizer from {location}: {error}. {fix}") from error
    if not tokenizer.encode("a", add_special_tokens=False):  # as it does given only tokenizer_config.json
        raise UserError(f"{location} has no tokenizer: its vocabulary is missing. {fix}")
    return tokenizer
