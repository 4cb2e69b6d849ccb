"""A tokenizer's files as the user gave them.

`save_pretrained` would write them anew, in a form that only this version of transformers is sure to read.
"""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_relative_import_files

SETTINGS, _SPECIAL, _TEMPLATE = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
_PATTERNS = (
    *(SETTINGS, _SPECIAL, "tokenizer.*", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)


def tokenizer_files(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """Each file by its name, with the end token and the template that the tokenizer has now."""
    folder = Path(tokenizer.name_or_path)
    patterns = (*_PATTERNS, *tokenizer.vocab_files_names.values())
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    stored, special = (json.loads(files.get(name, b"{}")) for name in (SETTINGS, _SPECIAL))
    settings = for_older_readers(stored)
    if code := _own_code(settings, folder):
        files |= {path.name: path.read_bytes() for path in code}
    elif "--" not in str(settings.get("auto_map")):  # `repository--module.Class` is fetched from the hub
        settings.pop("auto_map", None)  # it would send readers to a file that is not there
    if _text(settings.get("eos_token")) != tokenizer.eos_token:
        settings["eos_token"] = tokenizer.eos_token
    if _text(special.get("eos_token", tokenizer.eos_token)) != tokenizer.eos_token:
        files[_SPECIAL] = as_json(special | {"eos_token": tokenizer.eos_token})
    template = (folder / _TEMPLATE).read_text("utf-8") if _TEMPLATE in files else stored.get("chat_template")
    if isinstance(tokenizer.chat_template, str) and tokenizer.chat_template != template:
        settings["chat_template"] = tokenizer.chat_template  # where readers of any age look
        files[_TEMPLATE] = tokenizer.chat_template.encode()
    return files if settings == stored else files | {SETTINGS: as_json(settings)}


def stored_tokenizer_files(folder: Path) -> dict[str, bytes]:
    """The same without opening the tokenizer, which may need leave to run its code."""
    paths = [
        path for pattern in (*_PATTERNS, "*.tiktoken") for path in folder.glob(pattern) if path.is_file()
    ]
    if (folder / SETTINGS).exists():
        paths += _own_code(json.loads((folder / SETTINGS).read_bytes()), folder)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def for_older_readers(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 fails on two things that 5 writes. Both read these spellings."""
    settings = dict(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        tokens = settings.pop("extra_special_tokens")
        settings["additional_special_tokens"] = tokens or settings.get("additional_special_tokens", [])
    return settings


def as_json(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()


def _own_code(settings: dict[str, Any], folder: Path) -> list[Path]:
    """The files of a tokenizer that is written in Python, and those that they import."""
    classes = settings.get("auto_map") or ()
    classes = classes.get("AutoTokenizer", ()) if isinstance(classes, dict) else classes
    modules = [folder / f"{name.rpartition('.')[0]}.py" for name in classes if name]
    found = list(filter(Path.is_file, modules))
    return found + [Path(file) for module in found for file in get_relative_import_files(module)]


def _text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token
