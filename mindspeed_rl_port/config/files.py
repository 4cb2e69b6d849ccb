"""Find and read config files: the user's folders first, then the shipped presets."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor
from pydantic import ValidationError

from mindspeed_rl_port.compat.replacing import replacing
from mindspeed_rl_port.config import yaml_text
from mindspeed_rl_port.errors import UserError

MOST_REFERENCES = 10_000  # of `${...}`, with those behind each one
_PRIMARY = "_msrl_primary"
_HERE = re.compile(r"(?<!\\)\$\{here\}")  # the folder of the file that says so
_PACKAGE = Path(__file__).resolve().parent.parent
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class NotFoundError(UserError):
    """No searched folder has the file."""


@contextmanager
def reading(place: object, advice: str = "") -> Iterator[None]:
    """Report what the libraries that parse and check a file raise as the user's mistake at `place`."""
    try:
        yield
        return
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"at {'.'.join(map(str, first['loc'])) or 'the top'}: {first['msg']}"
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        cause = str(error).split("Config search path")[0].split("    full_key")[0].strip()
        cause = cause.removeprefix(f"In '{_PRIMARY}': ")
    except RecursionError:
        cause = "it includes or refers to itself, or is nested too deeply"
    raise UserError(f"Cannot read {place}: {cause}" + (advice and f". {advice}")) from None


def search_path(config_dir: str | Path | None) -> list[Path]:
    """--config-dir, the working folder, ./configs and the presets. In a checkout the last two are one."""
    folders = [*_starting_points(config_dir), Path("configs").resolve(), PRESETS]
    return list(dict.fromkeys(filter(os.path.isdir, folders)))


def _starting_points(config_dir: str | Path | None) -> list[Path]:
    if config_dir is None:
        return [Path.cwd()]
    folder = Path(config_dir).expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    return [folder, Path.cwd()]


def locate(name: str, config_dir: str | Path | None, what: str, group: str = "") -> Path:
    """The file that a name or a path means. `group` is a folder for such files in each searched one."""
    name = os.path.expanduser(name)
    if name.startswith(("/", "./", "../")):  # a missing file must not turn into the preset of its name
        return find(name, _starting_points(config_dir), what)
    places = [place for folder in search_path(config_dir) for place in (folder / group, folder)]
    if group:
        places.remove(PRESETS)  # those are of another kind
    return find(name, list(dict.fromkeys(filter(os.path.isdir, places))), what)


def find(name: str, folders: Sequence[Path], what: str) -> Path:
    if file := _yaml_file(folders, name):
        return file
    stem = re.sub(r"(?i)\.ya?ml$", "", name)
    if os.path.isabs(name):
        raise NotFoundError(f"There is no {what} {stem}.yaml.")
    names = {file.stem.lower(): file.stem for folder in folders for file in folder.glob("*.yaml")}
    nearest = get_close_matches(stem.lower(), names, n=1, cutoff=0.8)
    listed = ", ".join(sorted(names.values())) or "none"
    advice = f"Did you mean {names[nearest[0]]}?" if nearest else f"There are: {listed}."
    raise NotFoundError(f"No {what} {stem}.yaml in {' or '.join(map(str, folders))}. {advice}")


def _yaml_file(folders: Sequence[Path], name: str) -> Path | None:
    suffixes = [""] if name.lower().endswith((".yaml", ".yml")) else [".yaml", ".yml", ".YAML", ".YML"]
    files = (folder / f"{name}{suffix}" for folder in folders for suffix in suffixes)
    return next(filter(os.path.isfile, files), None)


def read_mapping(file: Path) -> dict[str, Any]:
    """One file as it stands."""
    with reading(file):
        content = yaml_text.parse(yaml_text.read_text(file), file.name)
    if not isinstance(content, dict | None):
        raise UserError(f"{file} should hold `key: value` lines, not {content!r:.60}.")
    return {str(key): value for key, value in (content or {}).items()}


def read_settings(file: Path) -> dict[str, Any]:
    """One file, with its folder in place of `${here}`. Its other references are resolved after merging."""
    folder = yaml_text.escaped(str(file.parent.resolve()))
    return dict(yaml_text.map_texts(read_mapping(file), lambda _, text: _HERE.sub(lambda _: folder, text)))


class _Folders(ConfigSource):
    """Has Hydra read every file, included ones too, with `read_settings`."""

    searched: ClassVar[Sequence[Path]] = ()  # not in Hydra's search path, whose grammar refuses some names

    @staticmethod
    def scheme() -> str:
        return "msrl"

    def load_config(self, config_path: str) -> ConfigResult:
        file = find(config_path, self.searched, "config")
        content = read_settings(file)
        package = re.search(r"(?m)\A(?:\s*#.*\n)*?\s*#\s*@package +(\S+)", yaml_text.read_text(file)[:512])
        header = {"package": package[1] if package else None}
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), header)

    def is_config(self, config_path: str) -> bool:
        return _yaml_file(self.searched, config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return any(os.path.isdir(folder / config_path) for folder in self.searched)

    def available(self) -> bool:
        return True

    def list(self, config_path: str, results_filter: object) -> list[str]:
        return sorted(file.stem for folder in self.searched for file in (folder / config_path).glob("*.yaml"))


def read(file: Path, folders: Sequence[Path]) -> Any:
    """The sections of a file in one of `folders`, with its `defaults` merged in and `${...}` left as is."""
    Plugins.instance().register(_Folders)
    store = ConfigStore.instance()
    with (
        reading(file),
        replacing(_Folders, searched=folders),
        warnings.catch_warnings(action="ignore"),  # Hydra asks for `_self_`; without it the file comes last
        # Hydra keeps its state in singletons, which the caller's own Hydra application may be using.
        replacing(GlobalHydra.instance(), hydra=None),
        replacing(VersionBase.instance(), version_base=None),
        replacing(JobRuntime(), conf=OmegaConf.create()),
        replacing(store, repo=dict(store.repo)),
    ):
        initialize(config_path=None, job_name="msrl", version_base=None)
        # Only a primary config may extend the search path, which can import code. So the user's is included.
        store.store(name=_PRIMARY, node={"defaults": [file.name]})
        try:
            return OmegaConf.to_container(compose(_PRIMARY, ["hydra.searchpath=[msrl://folders]"]))
        except (AssertionError, AttributeError, TypeError, IndexError):  # how Hydra meets odd entries
            raise ValueError("`defaults` should list files, as in `- model: [qwen3_8b]`.") from None


def read_block(name: str, folders: Sequence[Path]) -> Any:
    file = find(
        name, [folder / "model" for folder in folders if os.path.isdir(folder / "model")], "model block"
    )
    blocks = read_settings(file)
    if name not in blocks:
        raise UserError(f"{file} should have one top key, `{name}:`, with the model's keys under it.")
    return blocks[name]


def parse_value(key: str, text: str) -> Any:
    """An override's value, typed as it would be in a file."""
    # The shell has taken the quotes off a sentence, whose `: ` and ` #` YAML would act on.
    if key.replace("-", "_") == "system_prompt" and not re.fullmatch(r"(?s)null|\".*\"|'.*'", text):
        return text
    value = yaml_text.parse(text, "the value")
    if yaml_text.holds_text(key) and isinstance(value, list):
        return yaml_text.parse(f"{key}: {text}", "the value")[key]
    return text if yaml_text.holds_text(key) and isinstance(value, int | float) else value


def interpolate(sections: dict[str, Any]) -> Any:
    """Keys that each name the next twice would take for ever to resolve, so the references are counted."""
    resolve, counter = GrammarVisitor.visitInterpolation, count(1)

    def counted(*arguments: Any) -> Any:
        if next(counter) > MOST_REFERENCES:
            problem = f"it is over the limit of {MOST_REFERENCES} `${{...}}` references."
            raise InterpolationResolutionError(problem)
        return resolve(*arguments)

    with replacing(GrammarVisitor, visitInterpolation=counted):
        return OmegaConf.to_container(OmegaConf.create(sections), resolve=True, throw_on_missing=True)
