"""What makes a run the same run: its maths, models, data and user code. Never its layout or length."""

import ast
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mindspeed_rl_port.config.mindspeed.keys import SHARED
from mindspeed_rl_port.config.references import function_as_written
from mindspeed_rl_port.config.schema.config import ROLE_SECTIONS, Config
from mindspeed_rl_port.config.schema.fields import Section
from mindspeed_rl_port.config.sections import show
from mindspeed_rl_port.data.load import Splits
from mindspeed_rl_port.run.pins import Pins
from mindspeed_rl_port.weights.source import WeightSource

Identity = dict[str, dict[str, Any]]  # "settings" by key, "digests" by what they are of, and "pins"

_RUN_KEYS = "global_batch_size seed no_shuffle dpo_loss_type dpo_label_smoothing"
_TRAINED_ROLE_KEYS = """
    bf16 hidden_dropout moe_aux_loss_coeff moe_router_load_balancing_type seq_aux lr min_lr lr_decay_style
    lr_warmup_fraction weight_decay clip_grad adam_beta1 adam_beta2 adam_eps"""
_OFFLINE_KEYS = "token_level_loss beta"
_ON_POLICY_KEYS = """
    token_level_loss n_samples_per_prompt mini_batch_size epochs shuffle_mini_batch adv_estimator policy_loss
    clip_ratio clip_higher_enable clip_ratio_low clip_ratio_high clip_ratio_dual importance_sampling_cap
    entropy_coeff init_kl_coef kl_penalty use_kl_in_reward kl_ctrl_type kl_target kl_horizon gamma lam
    cliprange_value critic_warmup rule_reward verifier_function verifier_weight reward_model_weight
    overlong_buffer_enable overlong_buffer overlong_buffer_penalty_factor rollout_max_tokens
    filter_groups_enable filter_groups_metric filter_groups_max_batches filter_groups_train_batch_size"""
_SAMPLING_KEYS = "max_tokens temperature top_p top_k min_p seed ignore_eos"
_UNREAD_FIELDS = ("transformers_version", "_name_or_path")
_SAMPLED_TENSORS = 16
_CODE = "the code of "


def identify(
    config: Config,
    architectures: Mapping[str, Mapping[str, Any]],
    sources: Mapping[str, WeightSource],
    examples: Splits[Any],
    stop_ids: list[int],
    pins: Pins | None = None,
) -> Identity:
    """Models, data and the user's code count by content, so they may move."""
    digests = {
        "the training data": _digest_examples(examples.train),
        "the held-out data": _digest_examples(examples.valid),
    }
    for name, source in sources.items():
        digests[f"the {name}'s model"] = _digest(_model_parts(architectures[name], source))
    rl = config.rl
    for spec in (*(rl.verifier_function if rl.rule_reward else ()), rl.policy_loss, rl.adv_estimator):
        if config.on_policy and ":" in spec:
            name = function_as_written(spec, config.references)
            digests[_CODE + name] = _digest([_code(spec.rpartition(":")[0])])
    settings = {place: _shown(getattr(section, key), config) for place, section, key in _maths_keys(config)}
    if config.on_policy:
        settings |= {"the stop tokens": str(stop_ids), "the reward model": show("reward" in config.roles)}
    settings = {f"{SHARED}.stage": config.algorithm, **settings}
    return {"settings": settings, "digests": digests, "pins": pins.as_json() if pins else {}}


def differences(earlier: Identity, now: Identity) -> list[str]:
    """What only one side has, a role or a function, follows from a setting that is listed."""
    was, digests = earlier["settings"], earlier["digests"]
    for old, new in _moved_functions(digests, now["digests"]).items():
        whole_name = re.compile(rf"(?<![^\[,]){re.escape(old)}(?![^,\]])")
        was = {key: new.join(whole_name.split(value)) for key, value in was.items()}
    return [
        *(f"{key}: {was[key]} -> {new}" for key, new in now["settings"].items() if was.get(key, new) != new),
        *(f"{what} changed" for what, new in now["digests"].items() if digests.get(what, new) != new),
    ]


def changes_scores(earlier: Identity, now: Identity, config: Config) -> bool:
    """Whether the same weights might be evaluated differently."""
    starts = [f"{SHARED}.stage", "the held-out data"]
    if config.on_policy:
        starts += ["the reward", ROLE_SECTIONS["reward"], "the stop tokens", "generate_config.max_model_len"]
        starts += [f"rl_config.{key}" for key in ("rule_reward", "verifier_", "reward_model_weight")]
        starts += [f"generate_config.sampling_config.{key}" for key in ("max_tokens", "ignore_eos")]
        starts += [_CODE + _shown(spec, config) for spec in config.rl.verifier_function]
    else:
        starts += [f"{SHARED}.dpo_", "rl_config.", "the ref's model", ROLE_SECTIONS["ref"]]
    return any(line.startswith(tuple(starts)) for line in differences(earlier, now))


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


def _maths_keys(config: Config) -> Iterator[tuple[str, Section, str]]:
    tables: list[tuple[str, Section, str]] = [
        (SHARED, config.actor, _RUN_KEYS),
        *(
            (ROLE_SECTIONS[name], role, _TRAINED_ROLE_KEYS if name in config.trained_roles else "bf16")
            for name, role in config.roles.items()
        ),
        ("rl_config", config.rl, _ON_POLICY_KEYS if config.on_policy else _OFFLINE_KEYS),
    ]
    if config.on_policy:
        tables.append(("generate_config", config.generate, "max_model_len dtype"))
        tables.append(("generate_config.sampling_config", config.generate.sampling_config, _SAMPLING_KEYS))
    return ((f"{name}.{key}", section, key) for name, section, keys in tables for key in keys.split())


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.hexdigest()[:32]


def _digest_examples(examples: Sequence[Any]) -> str:
    """What the model and the verifiers are given, whatever kind of file held it."""
    encode = json.JSONEncoder(default=str).encode

    def parts() -> Iterator[bytes]:
        for example in examples:
            for name in ("ids", "prompt", "response", "scored", "chosen", "rejected"):
                if (ids := getattr(example, name, None)) is not None:
                    yield np.asarray(ids, "<i4").tobytes()
            if hasattr(example, "label"):
                yield encode([example.label, sorted(example.row.items())]).encode()

    return _digest(parts())


def _model_parts(fields: Mapping[str, Any], source: WeightSource) -> Iterator[bytes]:
    """Any training changes nearly every row, so a few rows tell two models apart."""
    yield json.dumps({k: v for k, v in fields.items() if k not in _UNREAD_FIELDS}, sort_keys=True).encode()
    read, names = source.reader(), sorted(source.shapes.keys() - source.drawn.keys())
    for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
        yield read(name, (slice(0, 1),)).float().numpy().tobytes()


def _code(module: str) -> bytes:
    """The module's own text, without its comments and spacing."""
    if not module.endswith(".py"):
        spec = importlib.util.find_spec(module)
        module = spec.origin if spec and spec.origin else ""
    path = Path(module).expanduser()
    if path.suffix != ".py" or not path.is_file():  # built in, compiled or zipped
        return b""
    return ast.unparse(ast.parse(path.read_bytes())).encode()
