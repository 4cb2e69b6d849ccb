"""Merge checked sections into a Config, and fill in the defaults that depend on other keys."""

import os
from contextlib import suppress
from typing import Any, TypeVar, cast, get_args

from pydantic import TypeAdapter, ValidationError

from mindspeed_rl_port.config.choices import choices_in, respelled, template_choices
from mindspeed_rl_port.config.mindspeed.keys import FIELDS, HINTS, REFUSALS, RoleSection, key_space
from mindspeed_rl_port.config.mindspeed.model_blocks import EVERY_FAMILY
from mindspeed_rl_port.config.mindspeed.partial_rollout import SPLITS, with_partial_rollout
from mindspeed_rl_port.config.schema.agents import (
    DEFAULT_RESPONSES_PER_EPISODE,
    SMALLEST_DEFAULT_EPISODE,
    SWITCHES,
    AgentSettings,
    ToolSettings,
)
from mindspeed_rl_port.config.schema.config import OFFLINE_ALGORITHMS, OFFLINE_SEQ_LENGTH, Algorithm, Config
from mindspeed_rl_port.config.schema.generation import GenerateConfig
from mindspeed_rl_port.config.schema.profiling import ProfilerConfig
from mindspeed_rl_port.config.schema.rl import (
    ADVANTAGE_ESTIMATORS,
    ON_POLICY_KEYS,
    POLICY_LOSSES,
    VERIFIER_NAMES,
    Resource,
    RLConfig,
)
from mindspeed_rl_port.config.schema.role import LAYOUT_DEPENDENT_TERMS, ROLES, SHARED, LoraConfig, RoleConfig
from mindspeed_rl_port.config.schema.run import SavingSettings
from mindspeed_rl_port.config.schema.section import Section, nest
from mindspeed_rl_port.config.sections import Table, Tables, block_name, inherits
from mindspeed_rl_port.errors import UserError, fail_on, show

S = TypeVar("S", bound=Section)
_UNSET: tuple[Any, ...] = (None, "", [])
_DTYPE_ALIASES = {"auto": None, "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_DTYPE_ALIASES |= {"half": "float16", "float": "float32"}  # torch's names
_CHOICES = choices_in(RoleSection, RLConfig, GenerateConfig, ProfilerConfig)
_CHOICES["dtype"] += _DTYPE_ALIASES
_CHOICES["stage"] += [prefix + name for prefix in ("", "ray_") for name in get_args(Algorithm)]
_OTHER_CHOICES = {  # of keys whose type is any text
    **EVERY_FAMILY,
    **{key: refusal.allowed for key, refusal in REFUSALS[SHARED].items()},
    "adv_estimator": ADVANTAGE_ESTIMATORS,
    "filter_groups_metric": VERIFIER_NAMES,
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss"),
    "policy_loss": POLICY_LOSSES,
    "verifier_function": VERIFIER_NAMES,
}


def torchrun_world_size() -> int | None:
    """None unless this process was started by torchrun."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def _with_defaults(section: S, **defaults: Any) -> S:
    return section.replace(**{key: defaults[key] for key in defaults.keys() - section.model_fields_set})


class Resolver:
    """Reads only the sections that the run uses, so a role that it lacks raises nothing."""

    def __init__(self, tables: Tables) -> None:
        choices = {**_OTHER_CHOICES, **_CHOICES, **template_choices(*tables.values())}
        self.tables = {name: respelled(table, choices) for name, table in tables.items()}
        self.hints: list[str] = []
        self.warnings: list[str] = []
        self.stated: Table = {}

    def config(self, algorithm: str | None, name: str, source: str) -> Config:
        self.algorithm = self._algorithm(algorithm)
        self.offline = self.algorithm in OFFLINE_ALGORITHMS
        section = self._role_section("actor")
        self.run, self.data = _with_defaults(section.run, save=f"runs/{name}"), section.data
        if self.offline:
            self.data = _with_defaults(self.data, seq_length=OFFLINE_SEQ_LENGTH)
        actor = section.role
        actor = _with_defaults(actor, load=actor.tokenizer_name_or_path, tokenizer_name_or_path=actor.load)
        generate = self._generate(actor)
        rl = self._rl(generate)
        self._honoured("msprobe_config")

        rl = _with_defaults(rl, share_backbone=self._can_share_backbone(actor, rl))
        roles = self._without_idle_lora(self._place(self._roles(actor, rl), rl))
        trained = [role for name, role in roles.items() if ROLES[name].trained]
        exact = not any(role.value_of(key) for role in trained for key in LAYOUT_DEPENDENT_TERMS)
        resources = {ROLES[name].resource: Resource(num_npus=roles[name].layout.num_ranks) for name in roles}
        self._warn_of_other_meanings()
        if self.offline:
            self.hints += [key for key in (*ON_POLICY_KEYS, SPLITS) if self._states("rl_config", key)]
            if self.tables["generate_config"].keys() - {"trust_remote_code"}:
                self.hints.append("generate_config")
        return Config(
            algorithm=self.algorithm,
            run=self.run,
            data=self.data,
            roles=roles,
            rl=_with_defaults(rl, share_prompt=exact).replace(**resources),
            generate=generate,
            profiler=self._profiler(),
            source=source,
            hints=self.hints,
            stated=self.stated,
            warnings=self.warnings,
        )

    def _warn_of_other_meanings(self) -> None:
        """Keys that MindSpeed-RL's files may hold to no effect, and that do have one in TRL."""
        if not self.offline and self._states("rl_config", "beta"):
            self.warnings.append(
                "rl_config.beta is DPO's. The weight of the KL term is rl_config.init_kl_coef."
            )

    def _algorithm(self, launched_as: str | None) -> Algorithm:
        stage = {**self.tables.get(SHARED, {}), **self.tables.get("actor_config", {})}.get("stage")
        stated = str(stage).removeprefix("ray_") if stage else None
        if stated and stated not in get_args(Algorithm):
            raise UserError(f"{SHARED}.stage={stage}: use ray_grpo, ray_dapo, ray_ppo, dpo or sft.")
        if stated and launched_as and stated != launched_as:
            self.warnings.append(f"The config's stage is {stage}, but this script runs {launched_as}.")
        return cast(Algorithm, launched_as or stated or "grpo")

    def _honoured(self, *sections: str) -> dict[str, tuple[str, Any]]:
        """Merge sections, lowest first, into {schema key: (place, value)}. Sets hints aside."""
        space = key_space(sections[-1])
        merged = {
            key: (f"{section}.{key}", value)
            for section in sections
            for key, value in self.tables.get(section, {}).items()
            if section != SHARED or inherits(sections[-1], key)
        }
        stated = {key: entry for key, entry in merged.items() if entry[1] not in _UNSET}
        self.stated |= {key: value for key, (_, value) in stated.items()}
        if stated.pop("skip_train", ("", False))[1]:
            stated["train_iters"] = (f"{SHARED}.skip_train", 0)
        if "pretrained_checkpoint" in stated:
            self.hints += ["pretrained_checkpoint"] if "load" in stated else []
            stated.setdefault("load", stated.pop("pretrained_checkpoint"))
        refusals = REFUSALS.get(space, {})
        refused = [key for key in refusals if key in stated and stated[key][1] not in refusals[key].allowed]
        fail_on([refusals[key].message(*stated[key]) for key in refused])
        if space != "msprobe_config":  # settings of a tool that is switched off
            self.hints += stated.keys() & HINTS[space]
        idle = () if "lora_target_modules" in stated else LoraConfig.model_fields  # they may hold anything
        return {key: entry for key, entry in stated.items() if FIELDS[space].get(key) and key not in idle}

    def _build(self, model: type[S], *sections: str) -> S:
        paths = FIELDS[key_space(sections[-1])]
        stated = {paths[key]: entry for key, entry in self._honoured(*sections).items()}
        try:
            return model.model_validate(nest({path: value for path, (_, value) in stated.items()}))
        except ValidationError as error:
            reasons: dict[str, list[str]] = {}
            for problem in error.errors():
                place, value = next(stated[path] for path in stated if problem["loc"][: len(path)] == path)
                reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
                reasons.setdefault(f"{place}={show(value)}", []).append(reason)
            lines = [f"{place}: {', or '.join(dict.fromkeys(found))}." for place, found in reasons.items()]
            raise UserError("\n".join(lines)) from None

    def _role_section(self, name: str) -> RoleSection:
        section = ROLES[name].section
        built = self._build(RoleSection, f"model.{block_name(self.tables, section)}", SHARED, section)
        if built.role.layout.tensor_model_parallel_size == 1:
            return built.replace(role=built.role.with_keys(sequence_parallel=False))
        return built

    def _states(self, section: str, key: str) -> bool:
        return self.tables.get(section, {}).get(key) not in _UNSET

    def _roles(self, actor: RoleConfig, rl: RLConfig) -> dict[str, RoleConfig]:
        roles = {"actor": actor}
        if self._has_reference(rl):
            load = self._reference_weights(actor, rl)
            own_layout = self.tables.get("ref_config") and not rl.share_backbone
            if rl.share_backbone:
                self.hints += filter(self.tables.get, ["ref_config"])
            roles["ref"] = self._other_role("ref", actor, load) if own_layout else actor.replace(load=load)
        if self.algorithm == "ppo":
            roles["critic"] = self._other_role("critic", actor, actor.load)
        if not self.offline and self.tables.get("reward_config"):
            load = self.tables["reward_config"].get("tokenizer_name_or_path") or ""
            roles["reward"] = self._other_role("reward", actor, str(load))
        if not self.offline and self.tables.get("teacher_config"):
            roles["teacher"] = self._teacher(actor)
        unused = [ROLES[name].section for name in ROLES.keys() - roles]
        self.hints += filter(self.tables.get, unused)
        return {name: self._with_base(name, role, actor) for name, role in roles.items()}

    def _with_base(self, name: str, role: RoleConfig, actor: RoleConfig) -> RoleConfig:
        """lora_base_model belongs to the `load` beside it, and so to each role that loads the same."""
        if self._states(ROLES[name].section, "lora_base_model"):
            return role
        shared = self.tables.get(SHARED, {})
        bases = {str(shared.get("load") or actor.load): str(shared.get("lora_base_model") or "")}
        if self._states("actor_config", "lora_base_model"):
            bases[actor.load] = actor.lora_base_model
        return role.replace(lora_base_model=bases.get(role.load, ""))

    def _teacher(self, actor: RoleConfig) -> RoleConfig:
        """The shared section's tokenizer is the actor's alone."""
        teacher = self._other_role("teacher", actor, "")
        if not self._states("teacher_config", "tokenizer_name_or_path") and teacher.load != actor.load:
            teacher = teacher.replace(tokenizer_name_or_path=teacher.load)
        return teacher

    def _has_reference(self, rl: RLConfig) -> bool:
        return self.algorithm == "dpo" or (not self.offline and rl.init_kl_coef > 0)

    def _can_share_backbone(self, actor: RoleConfig, rl: RLConfig) -> bool:
        """Unless the reference has weights, keys or devices of its own."""
        if not actor.has_adapters or self.tables.get("ref_config", {}).keys() - {"load"}:
            return False
        has_devices = rl.reference_resource.num_npus and not rl.use_integrated_worker
        return not has_devices and self._reference_weights(actor, rl) == actor.load

    def _without_idle_lora(self, roles: dict[str, RoleConfig]) -> dict[str, RoleConfig]:
        adapted = [name for name, role in roles.items() if ROLES[name].trained and role.has_adapters]
        if not adapted and (idle := self.stated.keys() & {"lora_r", "lora_alpha"}):
            self.hints += idle
            self.warnings.append("LoRA is off without lora_target_modules, so all weights are trained.")
        for name in roles.keys() - adapted:
            section = ROLES[name].section
            own = {key for key in LoraConfig.model_fields if self._states(section, key)}
            self.hints += [f"{section}.{key}" for key in own.difference(self.hints)]
        return roles | {name: roles[name].replace(lora=LoraConfig()) for name in roles.keys() - adapted}

    def _reference_weights(self, actor: RoleConfig, rl: RLConfig) -> str:
        path = rl.integrated_mode_config.ref_model_load_path
        places = {
            "ref_config.load": self.tables.get("ref_config", {}).get("load"),
            f"{SHARED}.ref_model": self.run.ref_model,
            "rl_config.integrated_mode_config.ref_model_load_path": path,
        }
        named = {place: str(load) for place, load in places.items() if load}
        if len(set(named.values())) > 1:
            listed = " and ".join(f"{place}={load}" for place, load in named.items())
            raise UserError(f"{listed} name different reference models. Keep one.")
        return next(iter(named.values()), actor.load)

    def _other_role(self, name: str, actor: RoleConfig, default_load: str) -> RoleConfig:
        section = ROLES[name].section
        built = self._role_section(name)
        role, own, run = built.role, dict(built.run) | dict(built.data), dict(self.run) | dict(self.data)
        differing = [key for key in run if self._states(section, key) and own[key] != run[key]]
        problems = []
        for key in differing:
            if key in SavingSettings.model_fields:
                self.hints.append(f"{section}.{key}")
            else:
                problem = f"the whole run has one {key}, now {show(run[key])}. Set it in {SHARED} only."
                problems.append(f"{section}.{key}={show(own[key])}: {problem}")
        fail_on(problems)
        load = role.load if self._states(section, "load") else default_load
        tokenizer = actor.tokenizer_name_or_path if load == actor.load else load
        return _with_defaults(role, tokenizer_name_or_path=tokenizer).replace(load=load)

    def _place(self, roles: dict[str, RoleConfig], rl: RLConfig) -> dict[str, RoleConfig]:
        given = {name: getattr(rl, ROLES[name].resource).num_npus for name in roles}
        actor_ranks = given["actor"] or torchrun_world_size() or roles["actor"].layout.ranks_per_replica
        placed = {}
        for name, role in roles.items():
            on_actors_ranks = name == "actor" or rl.use_integrated_worker
            default = actor_ranks if on_actors_ranks else role.layout.ranks_per_replica
            is_actor = name == "ref" and rl.share_backbone
            placed[name] = role.with_keys(num_ranks=actor_ranks if is_actor else given[name] or default)
        loaded = roles.keys() - ({"ref"} if rl.share_backbone else set())
        unloaded = (ROLES[name].resource for name in ROLES.keys() - loaded)
        self.hints += [f"{key}.num_npus" for key in unloaded if getattr(rl, key).num_npus]
        return placed

    def _generate(self, actor: RoleConfig) -> GenerateConfig:
        table = self.tables.setdefault("generate_config", {})
        if str(table.get("dtype")) in _DTYPE_ALIASES:
            table["dtype"] = _DTYPE_ALIASES[table["dtype"]]
        generate = self._build(GenerateConfig, "generate_config")
        generate = _with_defaults(generate, dtype="bfloat16" if actor.bf16 else "float32")
        return generate.replace(sampling_config=_with_defaults(generate.sampling_config, seed=self.run.seed))

    def _profiler(self) -> ProfilerConfig:
        """While it is off, its other keys may hold anything."""
        if not self.tables.get("profiler_config", {}).get("integrated.profile"):
            return ProfilerConfig()
        return self._build(ProfilerConfig, "profiler_config")

    def _set_idle_agent_keys_aside(self) -> None:
        """While their feature is off they may hold anything, such as MindSpeed-RL's zeros."""
        table = self.tables.get("rl_config", {})
        with suppress(KeyError, ValidationError):  # an environment variable gives "false" as text
            table["multi_turn_enable"] = TypeAdapter(bool).validate_python(table["multi_turn_enable"])
        switched_on = set() if self.offline else {key for key in SWITCHES if table.get(key)}
        idle = set() if switched_on else set(AgentSettings.model_fields)
        if switched_on == {"agent"}:
            idle = set(ToolSettings.model_fields) - {"tool_parser_format"}
        if "multi_turn_enable" not in switched_on:
            idle.add("tool_config_path")
        if not self.offline and table.get("tool_config_path") and "multi_turn_enable" not in table:
            self.warnings.append("The tools of tool_config_path need rl_config.multi_turn_enable=true.")
        for key in idle & table.keys():
            if table.pop(key) not in (*_UNSET, AgentSettings.model_fields[key].default):
                self.hints.append(key)

    def _rl(self, generate: GenerateConfig) -> RLConfig:
        self._set_idle_agent_keys_aside()
        rl, longest = self._build(RLConfig, "rl_config"), generate.sampling_config.max_tokens
        if not self.offline:
            rl = with_partial_rollout(rl, self.stated)
            if rl.max_staleness:  # under either name
                self.stated.setdefault("max_staleness", rl.max_staleness)
        if rl.has_agent:
            default = max(DEFAULT_RESPONSES_PER_EPISODE * longest, SMALLEST_DEFAULT_EPISODE)
            longest = rl.max_total_response_length or default
            has_verifiers = not rl.environment or "verifier_function" in rl.model_fields_set
            rl = _with_defaults(rl, max_total_response_length=longest, rule_reward=has_verifiers)
        rl = _with_defaults(
            rl,
            token_level_loss=rl.policy_loss != "gspo" or self.offline,
            verifier_weight=(1.0,) * len(rl.verifier_function),
            rollout_max_tokens=longest,
            filter_groups_metric=rl.verifier_function[0],
            filter_groups_train_batch_size=self.run.global_batch_size,
        )
        if rl.max_staleness and not rl.importance_sampling_range:
            rl = _with_defaults(rl, importance_sampling_cap=2.0)
        if self.algorithm == "dapo" or self.tables.get("teacher_config"):
            rl = _with_defaults(rl, init_kl_coef=0.0)
        if self.algorithm == "ppo":
            rl = _with_defaults(rl, adv_estimator="gae")
        if self.algorithm == "ppo" and not rl.use_kl_in_reward:
            if rl.init_kl_coef and self._states("rl_config", "init_kl_coef"):
                self.warnings.append("PPO applies init_kl_coef only with rl_config.use_kl_in_reward=true.")
            rl = rl.replace(init_kl_coef=0.0)
        batch = rl.filter_groups_train_batch_size if rl.filter_groups_enable else self.run.global_batch_size
        return rl.replace(mini_batch_size=min(rl.mini_batch_size or batch, batch))
