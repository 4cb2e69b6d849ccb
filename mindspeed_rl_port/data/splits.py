"""Sorts a data set's files into subsets and splits, and chooses among them.

`datasets` leaves out a file whose name holds no split word, takes testset.jsonl for training data, and
orders files by pattern, so it would change the rows of runs that exist.
"""

import glob
import re
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from fsspec.utils import glob_translate

from mindspeed_rl_port.config.schema.values import as_list
from mindspeed_rl_port.data.text import SUFFIXES, format_of
from mindspeed_rl_port.errors import Note, UserError

Catalogue = dict[str, dict[str, list[str]]]  # subset -> split -> file names
_PLAIN_WORD = re.compile(
    r"(?i)(?<![a-z])(?:(?P<train>train(ing)?)|(?P<validation>val(id(ation)?)?|dev)|(?P<test>test|eval))(?![a-z])"
)
# Also as in testset, myTest and 测试集. It is tried second, since evaluation/train.json is training data.
_ANY_WORD = re.compile(
    r"(?i)(?:(?<![a-z])|(?-i:(?=Train|Valid|Test)))"
    r"(?:(?P<train>train(ing)?|训练集)|(?P<validation>val(id(ation)?)?|dev|验证集)"
    r"|(?P<test>test(ing)?|eval(uation)?|h[eo]ld[-_]?out|测试集))(?:sets?|data(?:set)?|split)?(?-i:(?![a-z]))"
)
_WITHIN_A_WORD = re.compile("(?P<validation>val(id(ate|ation)?)?|dev|验证)|(?P<test>(test|eval)s?|测试)")
_SHARD = re.compile(r"(?:^|/)(\w+)(?:/data)?-\d{5}-of-\d{5}")  # as push_to_hub and save_to_disk name a split
_TOPIC = re.compile(r"[a-z]([_ -](testing|evaluation)|Test)\b")  # as in hypothesis_testing.json
_KEPT_FROM_TRAINING = re.compile(
    r"(?i)train[-_.]?(val(id(ation)?)?|dev|test|eval|h[eo]ld[-_]?out)(?=\.[^/]*$)"
)
_PURPOSE = re.compile("[_-](sft|gen|prefs)(?![a-z])")


def kind_of(name: str) -> str:
    """train, validation or test. A file that is called only `test` is that, whatever its folder."""
    word = _word(name)
    if not word or word.lastgroup == "train":
        word = _ANY_WORD.fullmatch(PurePosixPath(name).name.partition(".")[0])
    return (word and word.lastgroup) or "train"


def _word(name: str) -> re.Match[str] | None:
    return _PLAIN_WORD.search(name) or _ANY_WORD.search(name)


def _by_twin(name: str, listed: set[str]) -> str:
    """gsm8ktest.json is held out if gsm8ktrain.json lies beside it, though latest.json is not."""
    for word in _WITHIN_A_WORD.finditer(name := name.lower()):
        if any(
            name[: word.start()] + train + name[word.end() :] in listed
            for train in ("train", "训练", "训练集")
        ):
            return str(word.lastgroup)
    return "train"


def by_name(names: list[str]) -> Catalogue:
    """A word such as `test` gives the split, and the folders above it the subset."""
    catalogue: Catalogue = {}
    is_pushed = any(name.startswith("data/train-00000-of-") for name in names)
    purposes = set(_PURPOSE.findall("/".join(names)))
    listed = {name.lower() for name in names}
    has_train = any(word.lastgroup == "train" for word in map(_word, names) if word)
    for name in names:
        split, word = kind_of(name), _word(name)
        is_loose = word is not None and word.re is _ANY_WORD
        if is_loose and not has_train and _TOPIC.search(name):
            split, word = "train", None
        split = _by_twin(name, listed) if split == "train" else split
        own = shard[1] if (shard := _SHARD.search(name)) and not _ANY_WORD.fullmatch(shard[1]) else ""
        # train_sft and train_gen are two splits, but train_algebra.json and train_geometry.json are one.
        is_saved = re.search(r"(^|/)data[/-]", name) and re.match("(train|test|val[a-z]*)_[a-z]", own)
        if is_saved or (own and is_pushed and name.startswith("data/")):
            split = own
        elif split == "train" and (kept := _KEPT_FROM_TRAINING.search(name)):
            split = f"train_{kept[1].lower()}"
        elif word and len(purposes) > 1 and (purpose := _PURPOSE.match(name, word.end())):
            split += f"_{purpose[1]}"
        if word and is_loose and name.count("/", word.end()) > 1:  # trainset/math/a.json is of a subset
            word = None
        subset = name[: word.start() if word else None].rpartition("/")[0] or "default"
        catalogue.setdefault(subset, {}).setdefault(split, []).append(name)
    return catalogue


def as_converted(names: list[str]) -> Catalogue:
    catalogue: Catalogue = {}
    for name in names:
        if not (match := re.fullmatch(r"([^/]+)/([^/]+?)(?:-part\d+)?/\d{4}\.parquet", name)):
            return {}
        catalogue.setdefault(match[1], {}).setdefault(match[2], []).append(name)
    return catalogue


def by_card(folder: Path, names: list[str]) -> Catalogue:
    """By the `configs` in a data set card's header. Empty if there are none that can be read."""
    readme = folder / "README.md"
    text = readme.read_text("utf-8-sig", "replace") if readme.is_file() else ""
    header = re.match(r"(?s)\s*---\s*\n(.*?\n)---", text)
    block = re.search(r"(?m)^configs:.*\n(?:[ -].*\n)*", header[1] if header else "")
    catalogue: Catalogue = {}
    try:
        for config in yaml.safe_load(block[0])["configs"] if block else ():
            splits = _card_splits(config, names)
            # A subset whose files are absent stays listed, so that another is never taken in its place.
            catalogue[str(config["config_name"])] = splits
            if config.get("default"):
                catalogue["default"] = splits
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, RecursionError, re.error):
        return {}
    return catalogue if any(catalogue.values()) else {}


def _card_splits(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    folder = PurePosixPath(config.get("data_dir") or "")
    splits: dict[str, list[str]] = {}
    if "data_dir" in config and not config.get("data_files"):
        for name in names:
            if format_of(name) and PurePosixPath(name).is_relative_to(folder):
                splits.setdefault(kind_of(str(PurePosixPath(name).relative_to(folder))), []).append(name)
        return splits
    for entry in as_list(config["data_files"]):
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        patterns = [re.sub(r"\*\*(?=[^/])", "**/*", str(folder / path)) for path in as_list(paths)]
        found = {name for p in patterns for name in filter(re.compile(glob_translate(p)).match, names)}
        # A file that is named outright stays listed, so that its absence is an error.
        found |= {pattern for pattern in patterns if not glob.has_magic(pattern) and format_of(pattern)}
        splits.setdefault(str(split), []).extend(sorted(found))
    return {split: files for split, files in splits.items() if not set(files).isdisjoint(names)}


def choose(catalogue: Catalogue, place: str, wanted: list[str], held_out: bool, note: Note) -> list[str]:
    if not catalogue:
        raise UserError(f"{place} holds no data file ({SUFFIXES}).")
    if len(wanted) < 2:
        wanted = [*wanted, ""] if wanted and wanted[0] in catalogue else ["", "".join(wanted)]
    subset = wanted[0] or (next(iter(catalogue)) if len(catalogue) == 1 else "default")
    if not catalogue.get(subset):
        names = [name for name in catalogue if catalogue[name]]
        raise UserError(f"{place} has the subsets {', '.join(names)}. Name one, as in {place}:{names[0]}.")
    splits = catalogue[subset]
    split = wanted[1]
    if split not in splits:
        word = _ANY_WORD.fullmatch(split)
        kinds = [word and word.lastgroup] if split else ["validation", "test"] if held_out else ["train"]
        # A split of that very name, or else the only one of its kind, as train_sft may be.
        alike = [[name for name in splits if _word(name) and kind_of(name) == kind] for kind in kinds]
        found = [kind for kind in kinds if kind in splits] + [same[0] for same in alike if len(same) == 1]
        split = next(iter(found or (splits if len(splits) == 1 and not split else ())), "")
    if split not in splits:
        example = f"{place}:{subset}:{next(iter(splits))}"
        raise UserError(f"{place} has the splits {', '.join(splits)}. Name one, as in {example}.")
    unused = [f"the split {name}" for name in splits if name != split and not wanted[1]]
    unused += [f"the subset {name}" for name in catalogue if catalogue[name] is not splits and not wanted[0]]
    if unused or (not wanted[1] and held_out == (kind_of(split) == "train")):
        note(f"{place}: reading the split {split}{''.join(f', not {name}' for name in unused[:5])}.")
    chosen = splits[split]
    if (shards := re.search(r"\d-of-(\d+)", chosen[0])) and len(chosen) < int(shards[1]):
        note(f"{place}: only {len(chosen)} of its {int(shards[1])} shards are there.")
    return chosen
