"""Writes a config's text back so that it loads unchanged, and without what came from the environment.

A variable may hold a secret, so whatever a run stores names the variable instead.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mindspeed_rl_port.config.files import reading
from mindspeed_rl_port.config.yaml_text import escaped, map_texts

References = Mapping[tuple[str, str], str]  # a key's name and its text -> that text with `${oc.env:NAME}`

_MODEL_KEYS = ("load", "tokenizer_name_or_path", "ref_model", "ref_model_load_path", "pretrained_checkpoint")
# By key, the keys that default to its value.
_FOLLOWERS: dict[str, tuple[str, ...]] = dict.fromkeys(_MODEL_KEYS, ("load", "tokenizer_name_or_path"))
_FOLLOWERS["verifier_function"] = ("filter_groups_metric",)
_VARIABLE = re.compile(r"(?<!\\)((?:\\\\)*\$\{\s*)oc\.env(?=\s*:)")
_MARK = "msrlvariable{}z"  # stands for a variable, whose name is in hex so that oc.decode lets it pass


def _mark(name: str, default: Any = None) -> Any:
    return _MARK.format(name.encode().hex()) if name in os.environ else default


OmegaConf.register_new_resolver("msrl.mark", _mark, replace=True)


def find_references(written: dict[str, Any], resolved: dict[str, Any]) -> References:
    """Resolves the config again with marks for the variables, to follow them through other keys too."""
    found: dict[tuple[str, str], str] = {}

    def visit(marked: Any, values: Any, key: str) -> None:
        for place, value in values.items() if isinstance(values, dict) else enumerate(values):
            name = key if isinstance(values, list) else str(place)
            # A variable that chooses a key, or that is decoded to a list, cannot be followed.
            with suppress(OmegaConfBaseException, LookupError, TypeError):
                if isinstance(value, dict | list):
                    visit(marked[place], value, name)
                elif isinstance(value, str) and marked[place] != value:
                    text = _with_variables(marked[place])
                    if _VARIABLE.search(text) and OmegaConf.create([text])[0] == value:
                        found.update({(holder, value): text for holder in (name, *_FOLLOWERS.get(name, ()))})

    with_marks = map_texts(written, lambda _, text: _VARIABLE.sub(r"\1msrl.mark", text))
    visit(OmegaConf.create(with_marks), resolved, "")
    return found


def as_written(sections: dict[str, Any], references: References) -> Any:
    return map_texts(sections, lambda key, text: references.get((key, text), escaped(text)))


def function_as_written(spec: str, references: References) -> str:
    """What to store for `file.py:name`. The name always shows, and so does all of a built-in one."""
    _, colon, name = spec.rpartition(":")
    written = next((text for (_, value), text in references.items() if colon and value == spec), spec)
    return written if written.endswith(colon + name) else f"{written}:{name}"


def expand_variables(text: str, place: object) -> str:
    """Only text that names a variable is read as a config's value."""
    with reading(place):
        return str(OmegaConf.create({"text": text}).text) if _VARIABLE.search(text) else text


def _with_variables(marked: str) -> str:
    return re.sub(
        r"(\\*)" + _MARK.format("([0-9a-f]+)"),
        lambda mark: f"{2 * mark[1]}${{oc.env:{bytes.fromhex(mark[2]).decode()}}}",
        escaped(marked),
    )
