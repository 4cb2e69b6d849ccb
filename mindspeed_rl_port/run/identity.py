"""What makes a run the same run: its maths, models, data and user code. Never its layout or length."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mindspeed_rl_port.config.references import function_as_written
from mindspeed_rl_port.config.schema.agents import AgentSettings
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import ON_POLICY_KEYS
from mindspeed_rl_port.config.schema.role import ROLES, SHARED, RoleConfig
from mindspeed_rl_port.config.schema.section import Key
from mindspeed_rl_port.config.tool_file import tool_file_content
from mindspeed_rl_port.config.user_code import code_of
from mindspeed_rl_port.data.run_data import Splits
from mindspeed_rl_port.errors import show
from mindspeed_rl_port.weights.source import WeightSource

Identity = dict[str, dict[str, Any]]  # "settings" by key, "digests" by what they are of, and "pins"

TRAINING_DATA, HELD_OUT_DATA = "the training data", "the held-out data"
TOOL_FILE = "the tool file"
_UNREAD_FIELDS = ("transformers_version", "_name_or_path")
_SAMPLED_TENSORS = 16
_CODE = "the code of "
_TEACHER = "the teacher"


def identify(
    config: Config, sources: Mapping[str, WeightSource], examples: Splits, stop_ids: list[int]
) -> Identity:
    """Models, data and the user's code count by content, so they may move."""
    digests = {TRAINING_DATA: examples.train_totals.digest, HELD_OUT_DATA: examples.valid_totals.digest}
    for name, source in sources.items():
        digests[f"the {name}'s model"] = _digest(
            [*_model_parts(source), *_lora_parts(config.roles[name], source)]
        )
    rl = config.rl
    for spec in (*_scoring_functions(config), rl.policy_loss, rl.adv_estimator):
        if config.on_policy and ":" in spec:
            name = function_as_written(spec, config.references)
            digests[_CODE + name] = _digest([code_of(spec)])
    if rl.tool_config_path:
        digests[TOOL_FILE] = _digest(tool_file_content(rl.tool_config_path))
    settings = {key.place: _shown(key.value, config) for key in maths_keys(config)}
    if config.on_policy:
        settings |= {"the stop tokens": str(stop_ids), "the reward model": show("reward" in config.roles)}
        settings[_TEACHER] = show("teacher" in config.roles)
    if config.data.data_weights:  # the same rows might be divided in another way
        settings["the rows of each data set"] = show(examples.sizes)
    settings = {f"{SHARED}.stage": config.algorithm, **settings}
    return {"settings": settings, "digests": digests}


def maths_keys(config: Config) -> Iterator[Key]:
    """All those that the schema does not mark otherwise."""
    exempt = ["neutral", "by content", *(["if offline"] if config.on_policy else [])]
    frozen = [role.section for role in ROLES.values() if not role.trained]
    for key in config.file_keys():
        section, name = key.path[:2]
        if any(mark in exempt for mark in key.marks) or (section in frozen and "if trained" in key.marks):
            continue
        is_on_policy = section == "generate_config" or (section == "rl_config" and name in ON_POLICY_KEYS)
        if config.on_policy or not is_on_policy:
            yield key


def differences(earlier: Identity, now: Identity, config: Config) -> list[str]:
    """A key that is newer than the earlier run was unset there, so it differs only if it is set now.

    What else only one side has, a role or a function, follows from a setting that is listed.
    """
    was, digests, stage = dict(earlier["settings"]), earlier["digests"], f"{SHARED}.stage"
    was.setdefault(_TEACHER, show(False))
    sections = {place.partition(".")[0] for place in was} if was[stage] == config.algorithm else set()
    for key in maths_keys(config):
        section, _, name = key.place.partition(".")
        if section in sections and name in config.stated:
            was.setdefault(key.place, _shown(key.default, config))
    for old, new in _moved_functions(digests, now["digests"]).items():
        whole_name = re.compile(rf"(?<![^\[,]){re.escape(old)}(?![^,\]])")
        was = {key: new.join(whole_name.split(value)) for key, value in was.items()}
    return [
        *(f"{key}: {was[key]} -> {new}" for key, new in now["settings"].items() if was.get(key, new) != new),
        *(f"{what} changed" for what, new in now["digests"].items() if digests.get(what, new) != new),
    ]


def changes_scores(earlier: Identity, now: Identity, config: Config) -> bool:
    """Whether the same weights might be evaluated differently."""
    starts = [f"{SHARED}.stage", HELD_OUT_DATA]
    if config.on_policy:
        starts += ["the reward", ROLES["reward"].section, "the stop tokens", "generate_config.max_model_len"]
        starts += [f"rl_config.{key}" for key in ("rule_reward", "verifier_", "reward_model_weight")]
        starts += [f"generate_config.sampling_config.{key}" for key in ("max_tokens", "ignore_eos", "stop")]
        starts += [_CODE + _shown(spec, config) for spec in _scoring_functions(config)]
        starts += [TOOL_FILE, *(f"rl_config.{key}:" for key in AgentSettings.model_fields)]
        if "teacher" in config.roles:  # its figure is of sampled answers
            starts += [_TEACHER, ROLES["teacher"].section, "generate_config.sampling_config"]
    else:
        starts += [f"{SHARED}.dpo_", "rl_config.", "the ref's model", ROLES["ref"].section]
    return any(line.startswith(tuple(starts)) for line in differences(earlier, now, config))


def _scoring_functions(config: Config) -> list[str]:
    rl = config.rl
    return [*(rl.verifier_function if rl.rule_reward else ()), *(name for _, name in rl.agent_functions)]


def _shown(value: Any, config: Config) -> str:
    if isinstance(value, tuple):
        return show([_shown(item, config) for item in value])
    return function_as_written(value, config.references) if isinstance(value, str) else show(value)


def _moved_functions(earlier: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Each function that has its earlier name and code in another file, by where it was."""

    def only_in(these: Mapping[str, str], others: Mapping[str, str]) -> dict[tuple[str, str], str]:
        return {
            (what.rpartition(":")[2], digest): what.removeprefix(_CODE)
            for what, digest in these.items()
            if what.startswith(_CODE) and what not in others and digest != _digest([b""])
        }

    gone, new = only_in(earlier, now), only_in(now, earlier)
    return {gone[function]: new[function] for function in gone.keys() & new.keys()}


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()[:32]


def _lora_parts(role: RoleConfig, source: WeightSource) -> Iterator[bytes]:
    """A checkpoint does not hold a frozen base, which is therefore looked at more closely."""
    if role.has_adapters:
        yield source.fingerprint().encode()
    if source.loaded:
        yield from source.loaded.open().samples()


def _model_parts(source: WeightSource) -> Iterator[bytes]:
    """Any training changes nearly every row, so a few rows tell two models apart."""
    fields = {name: value for name, value in source.fields.items() if name not in _UNREAD_FIELDS}
    yield json.dumps(fields, sort_keys=True).encode()
    read, names = source.reader(), sorted(source.shapes.keys() - source.drawn.keys())
    for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
        yield read(name, (slice(0, 1),)).float().numpy().tobytes()
