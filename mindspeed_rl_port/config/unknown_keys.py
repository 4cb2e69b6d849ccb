"""What to tell a user who wrote a key that we do not have."""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher, get_close_matches
from typing import Any

from mindspeed_rl_port.config.mindspeed.keys import FIELDS, KNOWN, SECTIONS, canonical, key_space
from mindspeed_rl_port.config.other_trainers import NO_KEY, OUR_KEYS, ROLE_PREFIXES, THEIR_SECTIONS
from mindspeed_rl_port.config.schema.role import ROLE_SECTIONS, SHARED
from mindspeed_rl_port.errors import fail_on

_MOST_LISTED = 12
_PLACES = [(space, key) for space in KNOWN for key in dict.fromkeys([*FIELDS[space], *sorted(KNOWN[space])])]
_ROLE_KEYS = {key for key, path in FIELDS[SHARED].items() if path[:1] == ("role",)}


def refuse_unknown(values: Mapping[str, Any]) -> None:
    """`values` has each unknown key's whole dotted name, and what it was set to."""
    found = dict(entry for place, value in values.items() for entry in _explain(place, value))
    lines = [f"Unknown key {place}. {text}" for place, text in found.items() if text]
    if rest := [place for place, text in found.items() if not text]:
        listed = ", ".join(rest[:_MOST_LISTED])
        more = f" and {len(rest) - _MOST_LISTED} more" if len(rest) > _MOST_LISTED else ""
        lines.append(f"Unknown key {listed}{more}. docs/keys.md lists the sections and their keys.")
    fail_on(lines)


def _explain(place: str, value: Any) -> Iterator[tuple[str, str | None]]:
    """Another trainer's section is explained key by key."""
    text = advice(place)
    is_section = (
        isinstance(value, Mapping) and value and (not text or place.rpartition(".")[2] in THEIR_SECTIONS)
    )
    if is_section:
        for key, inner in value.items():
            yield from _explain(f"{place}.{canonical(str(key))}", inner)
    else:
        yield place, text


def advice(place: str) -> str | None:
    """Our key for another trainer's, where a key of ours belongs, or what a slip of the hand meant."""
    section, _, key = place.partition(".")
    if section in SECTIONS and key in KNOWN[key_space(section)]:
        return f"If you wrote that as one name, put `{key}` under `{section}:`."
    place = canonical(place).lower()
    return _translation(place) or _home(place) or _misspelt_section(place) or _misspelt_key(place)


def _endings(place: str) -> list[str]:
    """`a.b.c`, `b.c` and `c`."""
    parts = place.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _translation(place: str) -> str | None:
    for pattern, text in NO_KEY.items():
        if pattern.search(place):
            return text
    for name in _endings(place):
        if name in OUR_KEYS:
            key, remark = OUR_KEYS[name]
            return f"Use {_for_role(key, place)}{remark}."
    return None


def _for_role(key: str, place: str) -> str:
    """A key that each role has goes to the section of the role that `place` is about."""
    space, _, name = key.partition(".")
    if space not in (SHARED, "actor_config") or name not in _ROLE_KEYS:
        return key
    prefixes = {section: section for section in (SHARED, *ROLE_SECTIONS)} | ROLE_PREFIXES
    return next((f"{prefixes[start]}.{name}" for start in prefixes if place.startswith(f"{start}.")), key)


def _home(place: str) -> str | None:
    """Only a key that has an effect is offered for a name in another trainer's section."""
    section = place.partition(".")[0]
    is_ours = section in SECTIONS or section == place
    for name in _endings(place):
        for space, key in sorted(_PLACES, key=lambda known: known[0] != section):
            if f".{name}." in f".{key}." and (is_ours or key in FIELDS[space]):
                return f"It belongs at {_for_role(f'{space}.{key}', place)}."
    return None


def _misspelt_section(place: str) -> str | None:
    nearest = _nearest(place.lower(), dict(zip(SECTIONS, SECTIONS, strict=True)))
    return f"Did you mean {nearest}?" if nearest and "." not in place else None


def _misspelt_key(place: str) -> str | None:
    section, name = place.partition(".")[0], place.rpartition(".")[2]
    own = key_space(section) if section in SECTIONS else None
    keys = {key.rpartition(".")[2]: f"{space}.{key}" for space, key in reversed(_PLACES)}
    keys |= {key.rpartition(".")[2]: f"{section}.{key}" for space, key in _PLACES if space == own}
    nearest = _nearest(name, keys | {theirs: _for_role(key, place) for theirs, (key, _) in OUR_KEYS.items()})
    return f"Did you mean {nearest}?" if nearest else None


def _nearest(name: str, meanings: Mapping[str, str]) -> str | None:
    """A slip changes a letter or two, or leaves out a word. A name with another word is another name."""
    words = name.split("_")
    for known in get_close_matches(name, meanings, n=3, cutoff=0.8):
        written = "".join(word for word in words if word not in known.split("_"))
        meant = "".join(word for word in known.split("_") if word not in words)
        lacks_a_word = not written and len(words) > 2
        if lacks_a_word or SequenceMatcher(None, written, meant).ratio() >= 0.75:
            return meanings[known]
    return None
