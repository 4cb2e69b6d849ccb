"""Rules on LoRA's keys."""

from mindspeed_rl_port.config.rules.base import NamedRole, Violation, Violations, either
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families.lora import ALL_LINEAR, linears, names_module
from mindspeed_rl_port.families.shape import Shape


def lora_targets(role: NamedRole, shape: Shape) -> Violations:
    targets, keys = role.config.lora.lora_target_modules, ["lora_target_modules"]
    if not targets:
        return
    modules = linears(shape)
    parts = [part for stacked in modules.values() for part in stacked]
    named = {t for t in targets for module in (*modules, *parts) if names_module(t, module)}
    if unknown := [target for target in targets if target not in {*named, ALL_LINEAR}]:
        fused, apart = (either(dict.fromkeys(m.rpartition(".")[2] for m in ms)) for ms in (modules, parts))
        yield Violation(
            keys,
            f"This {shape.model_type} model has no layer called {either(unknown)} that can take an adapter",
            f"use {ALL_LINEAR}, PEFT's names ({apart}) or Megatron's ({fused})",
        )
    for linear, stacked in modules.items():
        whole = [target for target in targets if names_module(target, linear)]
        each = [t for t in targets if t == ALL_LINEAR or any(names_module(t, part) for part in stacked)]
        if whole and each and len(stacked) > 1:
            problem = f"{whole[0]} gives a fused layer one A, and {each[0]} gives a part of it its own"
            yield Violation(keys, problem, "keep one of the two")


def shared_backbone(config: Config) -> Violations:
    if not config.reference_is_actor:
        return
    keys, fix = ["share_backbone"], "remove rl_config.share_backbone"
    if not config.actor.has_adapters:
        problem = "The reference can share the actor's weights only if LoRA leaves them frozen"
        yield Violation(keys, problem, f"set megatron_training.lora_target_modules, or {fix}")
    if (load := config.roles["ref"].load) != config.actor.load:
        loads = {"the actor's weights": config.actor.load, "the reference's weights": load}
        yield Violation([*keys, loads], "The reference is another model than the actor", fix)
