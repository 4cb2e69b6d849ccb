"""A resolved run, as small sections.

The fields' docstrings make docs/keys.md. One that ends with "Default:" describes a default that depends on
other keys. Where the field holds a placeholder, `resolve.py` fills it in, so a loaded config never shows it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

from omegaconf import OmegaConf
from pydantic import Field

from mindspeed_rl_port.config.references import References, as_written
from mindspeed_rl_port.config.schema.data import DataConfig
from mindspeed_rl_port.config.schema.generation import GenerateConfig
from mindspeed_rl_port.config.schema.profiling import ProfilerConfig
from mindspeed_rl_port.config.schema.rl import ADVANTAGE_ESTIMATORS, RLConfig
from mindspeed_rl_port.config.schema.role import ROLES, SHARED, RoleConfig
from mindspeed_rl_port.config.schema.run import RunConfig
from mindspeed_rl_port.config.schema.section import Key, Section, nest

Algorithm = Literal["grpo", "dapo", "ppo", "dpo", "sft"]
BatchKind = str  # ROLE_forward or ROLE_update. The actor's update is plain "update", as in the keys

OFFLINE_ALGORITHMS = ("dpo", "sft")
SMALLEST_DEFAULT_BUDGET = 2048
OFFLINE_SEQ_LENGTH = 2048


class BatchLimits(NamedTuple):
    """What one micro-batch may hold. None is no limit; at least one of the two is set."""

    max_tokens: int | None
    max_sequences: int | None


class Config(Section):
    algorithm: Algorithm
    run: RunConfig
    data: DataConfig
    roles: dict[str, RoleConfig]  # those in use, in the order of ROLES
    rl: RLConfig
    generate: GenerateConfig
    profiler: ProfilerConfig = ProfilerConfig()
    trains: bool = True  # not a key: false for an evaluation on its own

    # How the config was written. None of it changes the run, so equality leaves it out.
    source: str = Field(default="", exclude=True)
    hints: Sequence[str] = Field(default=(), exclude=True)  # stated keys that have no effect
    stated: dict[str, Any] = Field(default_factory=dict, exclude=True)  # keys of any section, as written
    warnings: Sequence[str] = Field(default=(), exclude=True)
    references: References = Field(default_factory=dict, exclude=True)  # text from the environment

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.model_dump() == other.model_dump()

    @property
    def on_policy(self) -> bool:
        return self.algorithm not in OFFLINE_ALGORITHMS

    @property
    def may_use_vllm(self) -> bool:
        return self.on_policy and self.generate.prefers_vllm(self.run.device)

    @property
    def separate_devices(self) -> int:
        """Those that rollout has to itself: none if it takes turns with the actor."""
        return (self.on_policy and self.rl.rollout_resource.num_npus) or 0

    @property
    def sampling_devices(self) -> int:
        return self.separate_devices or self.actor.layout.num_ranks

    @property
    def actor(self) -> RoleConfig:
        return self.roles["actor"]

    @property
    def reference_is_actor(self) -> bool:
        """The actor's engine then gives the reference's log-probs, and no second model is loaded."""
        return self.rl.share_backbone and "ref" in self.roles

    def engine_of(self, name: str) -> str:
        """The role whose loaded model gives this one's outputs."""
        return "actor" if name == "ref" and self.reference_is_actor else name

    @property
    def distills(self) -> bool:
        """A teacher with a coefficient of 0 only measures."""
        return "teacher" in self.roles and self.rl.distill_coef > 0

    @property
    def has_scorer(self) -> bool:
        """Whether anything but an agent or an environment gives rewards."""
        return self.rl.rule_reward or "reward" in self.roles

    @property
    def has_baseline(self) -> bool:
        """Rewards train the actor only with one. A critic, or the user's estimator, needs no group."""
        by_group = self.rl.adv_estimator in set(ADVANTAGE_ESTIMATORS) - {"gae"}
        return self.rl.n_samples_per_prompt > 1 or not by_group

    @property
    def needs_rewards(self) -> bool:
        """PPO always does, since it would scale the errors of a critic with nothing to predict up to 1."""
        return not self.distills or self.algorithm == "ppo"

    @property
    def trained_roles(self) -> dict[str, RoleConfig]:
        return {name: role for name, role in self.roles.items() if self.trains and ROLES[name].trained}

    def with_roles(self, **roles: RoleConfig) -> Self:
        return self.replace(roles=self.roles | roles)

    @property
    def max_prompt_tokens(self) -> int:
        """The longest prompt kept: RL drops those of max_prompt_length or more, then cuts to seq_length."""
        if not self.on_policy:
            return self.max_sample_tokens - 1
        kept = self.rl.max_prompt_length - 1
        return min(kept, self.data.seq_length or kept)

    @property
    def max_response_tokens(self) -> int:
        """What may follow a prompt: one response, or an agent's replies and its tools' results."""
        return self.rl.max_total_response_length or self.generate.sampling_config.max_tokens

    @property
    def response_key(self) -> str:
        """The key that sets `max_response_tokens`."""
        return "max_total_response_length" if self.rl.has_agent else "max_tokens"

    @property
    def max_sample_tokens(self) -> int:
        """The longest prompt plus response."""
        if not self.on_policy:
            assert self.data.seq_length is not None
            return self.data.seq_length
        longest = self.max_prompt_tokens + self.max_response_tokens
        return min(longest, self.generate.max_model_len or longest)

    @property
    def groups_per_update(self) -> int:
        rl = self.rl
        return rl.filter_groups_train_batch_size if rl.filter_groups_enable else self.run.global_batch_size

    @property
    def most_groups_in_flight(self) -> int:
        """With stale samples, no more than can be trained within the bound."""
        rl, batch = self.rl, self.groups_per_update
        if not rl.max_staleness:
            return self.run.global_batch_size
        return min(rl.groups_in_flight or 2 * batch, (rl.max_staleness + 1) * batch)

    @property
    def sequences_per_row(self) -> int:
        """A DPO pair is two sequences that always share a micro-batch."""
        return 2 if self.algorithm == "dpo" else 1

    def budget_key(self, kind: BatchKind) -> str:
        """The key of rl_config that gives this pass its token budget. Only some passes have their own."""
        own = f"{kind.removesuffix('_forward')}_max_packing_token_size"
        return own if getattr(self.rl, own, None) else "max_packing_token_size"

    def batch_limits(self, kind: BatchKind, preferred_tokens: int | None = None) -> BatchLimits:
        """`preferred_tokens` may lower the default budget, and never one that the user has set."""
        rl, prefix = self.rl, kind.removesuffix("_forward")
        role = self.actor if kind == "update" else self.roles[kind.partition("_")[0]]
        rows = getattr(rl, f"{kind}_micro_batch_size", None) or role.layout.micro_batch_size
        if rows and not rl.use_dynamic_bsz:
            return BatchLimits(None, rows * self.sequences_per_row)
        default = max(SMALLEST_DEFAULT_BUDGET, self.max_sample_tokens * self.sequences_per_row)
        tokens = getattr(rl, self.budget_key(kind)) or min(default, preferred_tokens or default)
        rows = getattr(rl, f"{prefix}_dynamic_max_batch_size", None) or rl.dynamic_max_batch_size
        return BatchLimits(tokens, rows * self.sequences_per_row if rows else None)

    def file_keys(self) -> Iterator[Key]:
        """Every key of the run, with the path that it has in a file."""
        yield from self.run.walk(SHARED)
        yield from self.data.walk(SHARED)
        for name, role in self.roles.items():
            for key in role.walk():
                if key.path[-1] != "num_ranks":
                    yield key._replace(path=(ROLES[name].section, key.path[-1]))
        yield from self.rl.walk("rl_config")
        yield from self.generate.walk("generate_config")
        if self.profiler.integrated.profile:
            yield from self.profiler.walk("profiler_config", marks=("neutral",))

    def to_yaml(self) -> str:
        """A config file that needs no other file and loads to an equal Config."""
        stage = f"ray_{self.algorithm}" if self.on_policy else self.algorithm
        values = {key.path: key.value for key in self.file_keys() if key.value not in (None, (), {})}
        sections = nest({(SHARED, "stage"): stage, **values})
        # What only follows the actor is left out, so that it still follows when the file is edited.
        for name, role in self.roles.items():
            follows = self.rl.use_integrated_worker and role.layout.num_ranks == self.actor.layout.num_ranks
            if name != "actor" and (follows or (name == "ref" and self.reference_is_actor)):
                del sections["rl_config"][ROLES[name].resource]
            if not role.has_adapters:
                del sections[ROLES[name].section]["lora_r"], sections[ROLES[name].section]["lora_alpha"]
        if self.rl.share_backbone == self.actor.has_adapters:
            del sections["rl_config"]["share_backbone"]
        own_weights = self.run.ref_model or self.rl.integrated_mode_config.ref_model_load_path
        follows = not own_weights and sections.get("ref_config") == sections["actor_config"]
        if follows or self.reference_is_actor:
            del sections["ref_config"]
        return OmegaConf.to_yaml(as_written(sections, self.references))
