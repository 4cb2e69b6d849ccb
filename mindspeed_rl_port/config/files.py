"""Find and read config files: a user's folder first, then the shipped presets."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mindspeed_rl_port.errors import UserError

_PRIMARY = "_msrl_primary"
_PACKAGE = Path(__file__).resolve().parent.parent
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Report the YAML libraries' errors as the user's mistake at `place`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        cause = str(error).split("Config search path")[0].split("    full_key")[0].strip()
        cause = cause.removeprefix(f"In '{_PRIMARY}': ")
        raise UserError(f"Cannot read {place}: {cause}") from None
    except RecursionError:
        raise UserError(f"Cannot read {place}: it includes or refers to itself.") from None


def search_path(config_dir: str | Path | None) -> list[Path]:
    if config_dir is None:
        return [PRESETS]
    folder = Path(config_dir).expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    return [folder, PRESETS]


def find(name: str, folders: Sequence[Path], what: str) -> Path:
    stem = name.removesuffix(".yaml")
    for folder in folders:
        if (folder / f"{stem}.yaml").is_file():
            return folder / f"{stem}.yaml"
    names = sorted({file.stem for folder in folders for file in folder.glob("*.yaml")})
    nearest = get_close_matches(stem, names, n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"There are: {', '.join(names) or 'none'}."
    raise UserError(f"No {what} {stem}.yaml in {' or '.join(map(str, folders))}. {advice}")


def read(file: Path, folders: Sequence[Path]) -> dict[str, Any]:
    """The sections of a file in one of `folders`, with its `defaults` merged in and `${...}` left as is."""
    # Hydra looks for its primary config in the first folder only, so ours just includes the real one.
    ConfigStore.instance().store(name=_PRIMARY, node={"defaults": [file.name]})
    later = ",".join(json.dumps(f"file://{folder}", ensure_ascii=False) for folder in folders[1:])
    with reading(file), warnings.catch_warnings(), initialize_config_dir(str(folders[0]), version_base=None):
        warnings.simplefilter("ignore")  # Hydra asks for `_self_`; without it the file itself comes last
        merged = compose(_PRIMARY, [f"hydra.searchpath=[{later}]"])
    return _as_dict(merged)


def read_block(name: str, folders: Sequence[Path]) -> Any:
    file = find(name, [folder / "model" for folder in folders], "model block")
    with reading(file):
        blocks = OmegaConf.to_container(OmegaConf.load(file))
    if not isinstance(blocks, dict) or name not in blocks:
        raise UserError(f"{file} should have one top key, `{name}:`, with the model's keys under it.")
    return blocks[name]


def parse_value(text: str) -> Any:
    """An override's value, typed as it would be in a file."""
    return _as_dict(OmegaConf.from_dotlist([f"value={text}"]))["value"]


def interpolate(sections: dict[str, Any]) -> dict[str, Any]:
    return _as_dict(OmegaConf.create(sections), resolve=True)


def _as_dict(node: Any, resolve: bool = False) -> dict[str, Any]:
    values = OmegaConf.to_container(node, resolve=resolve, throw_on_missing=resolve)
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}
