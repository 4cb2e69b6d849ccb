"""`msrl check`: say what a valid config means. Imports no torch and reads no weights or data."""

from collections.abc import Iterator
from itertools import chain
from math import ceil
from pathlib import Path

from mindspeed_rl_port.config.mindspeed.differences import differences
from mindspeed_rl_port.config.mindspeed.model_blocks import has_block, hf_config_from_block
from mindspeed_rl_port.config.pipeline import layers_per_chunk
from mindspeed_rl_port.config.references import function_as_written
from mindspeed_rl_port.config.rules.engine import passes
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.config.schema.role import LayoutConfig
from mindspeed_rl_port.config.tool_file import read_tool_file
from mindspeed_rl_port.memory.estimate import device_count, loaded_roles, trainer_devices
from mindspeed_rl_port.run.positions import architectures_at_hand, beyond_positions


def run(config: Config) -> int:
    topics = {
        "Run": _run(config),
        "Layout": _layout(config),
        "Batch": _on_policy_batch(config) if config.on_policy else _offline_batch(config),
        "Micro-batches": _micro_batches(config),
        "Shared prompts": _sharing(config),
    }
    if config.on_policy and (config.rl.max_staleness or config.separate_devices):
        topics["Rollout (docs/staleness.md)"] = chain(_staleness(config), _pools(config))
    if config.on_policy and (config.rl.importance_sampling_cap or config.rl.importance_sampling_range):
        topics["Correction"] = _correction(config.rl)
    if any(role.has_adapters for role in config.roles.values()):
        topics["LoRA (docs/lora.md)"] = _lora(config)
    if "teacher" in config.roles:
        topics["Teacher"] = _teacher(config)
    if config.rl.has_agent:
        topics["Agent"] = _agent(config)
    if config.rl.tool_config_path:
        topics["Tool file"] = _tool_file(config.rl.tool_config_path)
    if found := differences(config):
        topics["Where results differ from MindSpeed-RL's (docs/migration.md)"] = (
            f"- {text}" + (f"\n    As there: {override}" if override else "") for text, override in found
        )
    for title, lines in topics.items():
        print(f"\n{title}", *(f"  {line}" for line in lines), sep="\n")
    for warning in beyond_positions(config, architectures_at_hand(config)):
        print(f"\n{warning}")
    print("\nThe config is valid.")
    if not all(has_block(role) for role in config.roles.values()):
        print("With no model block, the layout is checked against the model's sizes when the run starts.")
    return 0


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _run(config: Config) -> Iterator[str]:
    actor, run = config.actor, config.run
    precision = "bf16" if actor.bf16 else "fp32"
    yield f"{config.algorithm.upper()} in {precision} on device {run.device}, saved to {run.save}"
    paths, weights = list(config.data.train_paths), config.data.data_weights
    if weights:
        paths = [f"{path} ({100 * w / sum(weights):.3g}%)" for path, w in zip(paths, weights, strict=True)]
    yield f"Model {actor.load}, data {', '.join(paths)}"


def _staleness(config: Config) -> Iterator[str]:
    rl, groups = config.rl, config.most_groups_in_flight
    if not rl.max_staleness:
        return
    samples = _count(groups * rl.n_samples_per_prompt, "sample")
    yield f"A trained token lags the weights by at most {_count(rl.max_staleness, 'version')}."
    yield f"Up to {_count(groups, 'group')} ({samples}) are in flight, and checkpoints hold them."
    yield f"An update takes the oldest {config.groups_per_update:,} that are whole. The rest go on after it."
    yield "It waits for any group that would become too stale, and drops none."


def _pools(config: Config) -> Iterator[str]:
    devices, trainer = config.separate_devices, _count(trainer_devices(config), "device")
    if not devices:
        yield "Rollout and training take turns on the same devices."
        return
    each = config.generate.ranks_per_engine if config.may_use_vllm else 1
    samplers = f"{_count(devices // each, 'sampler')} of {_count(each, 'device')}"
    yield f"The trainer has {trainer}, and rollout has {samplers}: {device_count(config)} devices in all."
    if config.rl.max_staleness:
        yield "The samplers go on while the actor trains."
    else:
        yield (
            "Warning: with max_staleness=0 the two pools wait for each other, so nothing overlaps. "
            "Set rl_config.max_staleness=1 or more."
        )


def _correction(rl: RLConfig) -> Iterator[str]:
    yield "Each token's policy loss is weighted by its probability in the trainer over that in the sampler."
    if rl.importance_sampling_range:
        low, high = rl.importance_sampling_range
        yield f"A weight under {low:g} or over {high:g} becomes 0."
    if rl.importance_sampling_cap:
        yield f"A weight is capped at {rl.importance_sampling_cap:g}."


def _lora(config: Config) -> Iterator[str]:
    for name, role in config.trained_roles.items():
        lora = role.lora
        if role.has_adapters:
            targets = ", ".join(lora.lora_target_modules)
            yield f"The {name} trains adapters of rank {lora.lora_r}, scaled by {lora.scale:g}, on {targets}."
        else:
            yield f"The {name} trains all of its weights."
    if config.reference_is_actor:
        yield "The reference is the actor as it started, so no second model is loaded."
    elif "ref" in config.roles:
        yield f"The reference is a second model, from {config.roles['ref'].load}."
    if config.actor.has_adapters:
        yield "Checkpoints hold the adapters, without the base. The run ends with adapter/ and a merged hf/."


def _teacher(config: Config) -> Iterator[str]:
    yield f"{config.roles['teacher'].load} scores each sampled token. Its vocabulary is checked at start-up."
    if not config.distills:
        yield "With distill_coef=0 it trains nothing, and only its reverse KL is logged."
        return
    yield f"A token's advantage gains {config.rl.distill_coef:g} x (the teacher's log-prob - the actor's)."
    if config.has_scorer and config.has_baseline:
        yield "Rewards train the actor too. With rule_reward=false, the verifiers' do not."
    elif config.rl.has_agent and config.has_baseline:
        yield "Any rewards that the episodes give train the actor too."
    elif config.rl.overlong_buffer_enable and config.has_baseline:
        yield "The length penalty trains the actor too."
    else:
        yield f"Only the teacher{' and the KL term train' if 'ref' in config.roles else ' trains'} the actor."


def _agent(config: Config) -> Iterator[str]:
    rl = config.rl
    for key, name in rl.agent_functions:
        yield f"{key}: {function_as_written(name, config.references)}, which is loaded when the run starts"
    yield f"Up to {config.max_response_tokens:,} tokens of replies and results may follow a prompt."
    if rl.uses_tools:
        yield f"An episode has up to {_count(rl.max_tool_calls, 'round')} of tool calls."


def _tool_file(path: str) -> Iterator[str]:
    """As with the model and the data, a config can be checked away from the file."""
    if not Path(path).expanduser().exists():
        yield f"Warning: there is no {path} from this folder, so it is not checked. A run needs it."
        return
    tools = read_tool_file(path)
    yield f"{path}: {'; '.join(map(str, tools.entries))}"
    yield from tools.notices


def _layout(config: Config) -> Iterator[str]:
    roles = loaded_roles(config)
    width = max(7, *(len(name) + 1 for name in roles))
    for name, role in roles.items():
        yield f"{name:<{width}}{_count(role.layout.num_ranks, 'rank')} = {_parallel_sizes(role.layout)}"
        block = hf_config_from_block(role) if has_block(role) else None
        if block and role.layout.pipeline_model_parallel_size > 1:
            chunks = layers_per_chunk(role, block["num_hidden_layers"])
            yield f"{'':<{width}}layers per pipeline chunk: {', '.join(map(str, chunks))}"
    if len(roles) > 1 and config.rl.use_integrated_worker:
        yield f"All roles share the actor's {_count(config.actor.layout.num_ranks, 'device')}."
    elif len(roles) > 1:
        yield f"Each role has its own devices, {trainer_devices(config)} in all."


def _parallel_sizes(layout: LayoutConfig) -> str:
    sizes = (
        f"DP {layout.data_parallel_size} x TP {layout.tensor_model_parallel_size} "
        f"x PP {layout.pipeline_model_parallel_size} x CP {layout.context_parallel_size}"
    )
    extras = {
        f"ring {layout.ring_size}": layout.ring_size > 1,
        f"Ulysses {layout.ulysses_size}": layout.ulysses_size > 1,
        "sequence parallel": layout.sequence_parallel,
        f"EP {layout.expert_model_parallel_size}": layout.expert_model_parallel_size > 1,
        "whole experts over TP x EP": layout.moe_tp_extend_ep,
    }
    return ", ".join([sizes, *(text for text, is_on in extras.items() if is_on)])


def _on_policy_batch(config: Config) -> Iterator[str]:
    rl, prompts = config.rl, config.run.global_batch_size
    n, mini = rl.n_samples_per_prompt, rl.mini_batch_size
    unit = "sampling round" if rl.filter_groups_enable else "iteration"
    yield f"Each {unit}: {_count(prompts, 'prompt')} x {n} = {_count(prompts * n, 'sample')}"
    if rl.filter_groups_enable:
        prompts, rounds = rl.filter_groups_train_batch_size, rl.filter_groups_max_batches
        limit = f"at most {_count(rounds, 'round')}" if rounds > 0 else "at most one pass over the data"
        yield f"Each iteration: {limit} to find {_count(prompts, 'prompt')} whose scores differ"
    last = f" (the last of an epoch: {_count(prompts % mini, 'prompt')})" if prompts % mini else ""
    yield f"Each optimizer step: {_count(mini, 'prompt')} = {_count(mini * n, 'sample')}{last}"
    steps, iterations = rl.epochs * ceil(prompts / mini), config.run.train_iters
    yield (
        f"{_count(steps, 'optimizer step')} an iteration ({_count(rl.epochs, 'epoch')}), "
        f"{steps * iterations:,} in {_count(iterations, 'iteration')}"
    )
    yield (
        f"A prompt has up to {config.max_prompt_tokens:,} tokens, a response up to "
        f"{config.generate.sampling_config.max_tokens:,}, a sample up to {config.max_sample_tokens:,}"
    )


def _offline_batch(config: Config) -> Iterator[str]:
    row = "pair" if config.algorithm == "dpo" else "example"
    yield f"Each iteration: one optimizer step on {_count(config.run.global_batch_size, row)}"
    total = config.run.global_batch_size * config.run.train_iters
    yield f"{_count(total, row)} in {_count(config.run.train_iters, 'iteration')}"
    yield f"A sequence has up to {config.max_sample_tokens:,} tokens"


def _micro_batches(config: Config) -> Iterator[str]:
    for kind in passes(config):
        tokens, sequences = config.batch_limits(kind)
        limits = [_count(size, noun) for size, noun in ((tokens, "token"), (sequences, "sequence")) if size]
        yield f"{kind.replace('_', ' '):<16}up to {' and '.join(limits)}"
    if config.run.device == "cpu" and config.batch_limits("update", 1) != config.batch_limits("update"):
        yield "A CPU fills them less, and so may repeat a prompt. Set max_packing_token_size to prevent that."
    yield "Sequences are packed." if config.rl.use_remove_padding else "Sequences are padded to the longest."


def _sharing(config: Config) -> Iterator[str]:
    n = config.rl.n_samples_per_prompt if config.on_policy else config.sequences_per_row
    if not config.rl.share_prompt:
        yield f"Off: each prompt is computed {_count(n, 'time')}."
        return
    if n > 1:
        yield from _group_sharing(config, n) if config.on_policy else ["Each pair's prompt is computed once."]
    yield "Rows that start alike, as with a system prompt, share that start within a micro-batch."


def _group_sharing(config: Config, n: int) -> Iterator[str]:
    tokens, sequences = config.batch_limits("update")
    prompt = config.max_prompt_tokens
    response = config.max_sample_tokens - prompt
    by_tokens = (tokens - prompt) // response if tokens else n
    together = min(n, sequences or n, by_tokens)
    if together == n:
        yield f"Each prompt is computed once for all {n} of its samples."
        return
    lengths = "At the longest lengths, a" if together < min(n, sequences or n) else "A"
    if together == 1:
        yield f"{lengths} micro-batch holds 1 sample, so it shares none: a prompt is computed {n} times."
    else:
        times = ceil(n / together)
        yield f"{lengths} micro-batch holds {together} of {n} samples: a prompt is computed {times} times."
    budget = f"rl_config.{config.budget_key('update')}={prompt + n * response}"
    if tokens is None:
        yield f"A token budget shares more. Any group fits rl_config.use_dynamic_bsz=true {budget}"
    elif by_tokens < n:
        yield f"If memory allows, any group fits a token budget of {budget}"
