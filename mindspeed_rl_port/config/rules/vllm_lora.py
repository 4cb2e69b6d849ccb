"""The adapters that vLLM cannot apply. Some it would refuse late, and others it would ignore in silence."""

from mindspeed_rl_port.config.hardware import is_ascend
from mindspeed_rl_port.config.rules.base import Keys, Violation, Violations, rules_in
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import show
from mindspeed_rl_port.families.lora import adapted_linears
from mindspeed_rl_port.families.shape import Shape

VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # a smaller adapter is padded to the next of them
_LATENT = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}
_OR_BUILTIN = ", or set generate_config.backend=builtin"


def adapted_modules(config: Config, shape: Shape) -> set[str]:
    """The actor's, by their Hugging Face names within a layer."""
    linears = adapted_linears(shape, config.actor.lora.lora_target_modules).values()
    return {module for linear in linears for module in linear.modules}


def is_routed_expert(module: str) -> bool:
    return ".experts." in module


def _targets(config: Config) -> dict[str, object]:
    return {"actor_config.lora_target_modules": list(config.actor.lora.lora_target_modules)}


def vllm_lora_rank(config: Config, shape: Shape) -> Violations:
    if config.actor.has_adapters and config.actor.lora.lora_r > VLLM_RANKS[-1]:
        problem = f"vLLM takes adapters of rank {VLLM_RANKS[-1]} at most"
        yield Violation(
            [{"actor_config.lora_r": config.actor.lora.lora_r}], problem, f"lower it{_OR_BUILTIN}"
        )


def vllm_lora_dtype(config: Config, shape: Shape) -> Violations:
    if (
        config.actor.has_adapters
        and config.run.device in ("cuda", "npu")
        and config.generate.dtype == "float32"
    ):
        keys: Keys = [_targets(config), {"generate_config.dtype": "float32"}]
        problem = "vLLM's LoRA kernels take only 16-bit numbers"
        yield Violation(keys, problem, f"set generate_config.dtype=bfloat16{_OR_BUILTIN}")


def vllm_lora_on_experts(config: Config, shape: Shape) -> Violations:
    adapted = sorted(
        {name.split(".")[-1] for name in filter(is_routed_expert, adapted_modules(config, shape))}
    )
    attention_only = "name only attention's layers in lora_target_modules"
    if adapted and shape.clamp:
        problem = f"The adapters of a {shape.model_type} model's experts are not sent to vLLM"
        yield Violation([_targets(config)], problem, attention_only + _OR_BUILTIN)
    elif 0 < len(adapted) < 3:
        problem = (
            f"vLLM adapts all three layers of an expert or none, and this is only {' and '.join(adapted)}"
        )
        fix = "name both linear_fc1 and linear_fc2, or all of gate_proj, up_proj and down_proj"
        yield Violation([_targets(config)], problem, fix + _OR_BUILTIN)
    if adapted and config.generate.expert_map_path:
        problem = "vllm-ascend cannot place experts' adapters by a map"
        yield Violation(
            [_targets(config), "expert_map_path"], problem, f"remove the map, or {attention_only}"
        )


def vllm_lora_in_graphs(config: Config, shape: Shape) -> Violations:
    generate = config.generate
    is_spread = generate.spreads_experts and generate.ranks_per_engine > 1
    if config.actor.has_adapters and is_ascend(config.run) and is_spread and not generate.enforce_eager:
        keys: Keys = [
            _targets(config),
            "infer_expert_parallel_size",
            "enable_expert_parallel",
            "enforce_eager",
        ]
        problem = "With adapters, vllm-ascend sends tokens to their experts in a way that no graph can hold"
        yield Violation(keys, problem, "set generate_config.enforce_eager=true")


def vllm_lora_beside_cpu_experts(config: Config, shape: Shape) -> Violations:
    if config.actor.has_adapters and shape.experts and config.run.device == "cpu":
        problem = "With any adapter, vLLM runs a model's experts on kernels that a CPU lacks"
        yield Violation([_targets(config)], problem, "set generate_config.backend=builtin")


def vllm_lora_on_latent_attention(config: Config, shape: Shape) -> Violations:
    """The decoding kernels of Ascend and the CPU read these layers' weights, and never call the layers.

    Elsewhere, vLLM 0.35's prefill calls the kv_b_proj that it kept before LoRA wrapped that layer.
    """
    adapted = sorted(_LATENT & {name.split(".")[-1] for name in adapted_modules(config, shape)})
    if adapted and config.run.device in ("cpu", "npu"):
        problem = f"On {config.run.device}, vLLM may decode without the adapters of {', '.join(adapted)}"
        fix = "leave them out of lora_target_modules, which may name linear_proj, linear_fc1 and linear_fc2"
        yield Violation([_targets(config)], problem, fix + _OR_BUILTIN)
    elif "kv_b_proj" in adapted:
        problem = "vLLM reads a prompt without the adapters of kv_b_proj, which is linear_kv_up_proj"
        others = {name.split(".")[-1] for name in adapted_modules(config, shape)} - {"kv_b_proj"}
        fix = f"set lora_target_modules={show(sorted(others) or ['o_proj'])}"
        yield Violation([_targets(config)], problem, fix + _OR_BUILTIN)


def vllm_lora_on_delta_nets(config: Config, shape: Shape) -> Violations:
    """vLLM fuses the two layers, and takes a missing first adapter to stand for all of their rows."""
    adapted = {name.split(".")[-1] for name in adapted_modules(config, shape)}
    if "in_proj_z" in adapted and "in_proj_qkv" not in adapted:
        problem = "vLLM cannot adapt in_proj_z without in_proj_qkv"
        yield Violation([_targets(config)], problem, "add in_proj_qkv to lora_target_modules" + _OR_BUILTIN)


VLLM_LORA_RULES = rules_in(globals(), Config, Shape)
