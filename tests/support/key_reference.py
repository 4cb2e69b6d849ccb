"""`python -m tests.support.key_reference` writes docs/keys.md from the schema's fields and their docstrings.

A docstring that ends with "Default: ..." describes a default that depends on other keys.
"""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple, get_args, get_origin

from mindspeed_rl_port.config.schema import agents, data, generation, profiling, rl, role, run
from mindspeed_rl_port.config.schema.block import ModelBlock
from mindspeed_rl_port.config.schema.section import Section
from mindspeed_rl_port.errors import show
from tests.support.pages import DOCS

PAGE = DOCS / "keys.md"


class Table(NamedTuple):
    title: str
    fields: type[Section]  # its own fields, without those that it inherits
    pages: str
    prefix: str = ""


SECTIONS = {
    "megatron_training": [
        Table("The run", run.RunConfig, "[evaluation](evaluation.md) and [devices](devices.md)"),
        Table("Saving and resuming", run.SavingSettings, "[checkpoints](checkpoints.md)"),
        Table("Data", data.DataConfig, "[data](data.md)"),
        Table(
            "Rows and templates", data.RowSettings, "[columns](data.md#columns) and [templates](templates.md)"
        ),
    ],
    "megatron_training, or a role's own section": [
        Table("The model", role.RoleConfig, "[models](models.md) and [roles](configuration.md#roles)"),
        Table("The optimizer", role.OptimizerConfig, "[pipelines and the optimizer](features/pipeline.md)"),
        Table(
            "The layout",
            role.LayoutConfig,
            "[pipelines](features/pipeline.md) and [context parallelism](features/context_parallel.md)",
        ),
        Table("LoRA", role.LoraConfig, "[LoRA](lora.md)"),
        Table("Kernels", role.KernelConfig, "[kernels](devices.md#kernels)"),
    ],
    "rl_config": [
        Table(
            "GRPO, DAPO and PPO",
            rl.RLConfig,
            "[GRPO](algorithms/grpo.md), [DAPO](algorithms/dapo.md), [PPO](algorithms/ppo.md) "
            "and [stale samples](staleness.md)",
        ),
        Table("Rewards", rl.RewardSettings, "[rewards](rewards.md)"),
        Table("Agents", agents.AgentSettings, "[agents](agents.md) and [the endpoint](endpoint.md)"),
        Table("Tools", agents.ToolSettings, "[tools](tools.md)"),
        Table(
            "Every algorithm",
            rl.CommonRLSettings,
            "[trackers](report.md#tensorboard-wandb-and-swanlab), [workers](workers.md) "
            "and [micro-batches](features/remove_padding.md#micro-batch-limits)",
        ),
    ],
    "generate_config": [
        Table("Sampling", generation.SamplingConfig, "[rollout](rollout.md)", "sampling_config."),
        Table("The sampler", generation.GenerateConfig, "[rollout](rollout.md)"),
        Table("vLLM", generation.VllmSettings, "[vLLM's layout](rollout.md#vllms-layout)"),
    ],
    "profiler_config": [
        Table("The profiler", profiling.ProfileSettings, "[profiling](profiling.md)", "integrated."),
    ],
}
INTRODUCTION = """\
# Keys

<!-- `python -m tests.support.key_reference` writes this page from mindspeed_rl_port/config/schema/. -->

Set a key under its section in a [config file](configuration.md), or on the command line:

```sh
msrl check --config-name grpo_smollm2_135m_cpu actor_config.lr=1e-5 rl_config.epochs=2
```

Most runs need only [`stage`](#stage-model-and-shorthands), `load`, `data_path`, `global_batch_size`,
`train_iters`, `lr`, `n_samples_per_prompt`, `verifier_function` and `sampling_config.max_tokens`. A role's
own section is `actor_config`, `ref_config`, `critic_config`, `reward_config` or `teacher_config`.

The last column says whether a run [resumes](checkpoints.md#resuming) with another value. "If the same" means
that it does if the model or the examples that the key leads to are the same. `resume: allow_changes` lets a
run go on after a change that it would refuse.
"""
# These are read while a config is resolved, so they have no field.
SHORTHANDS = {
    "megatron_training.stage": "The algorithm: `ray_grpo` (the default), `ray_dapo`, `ray_ppo`, `dpo` "
    "or `sft`. `ray_` is optional",
    "megatron_training.model": "The name of a [model block](configuration.md#model-blocks), for any role",
    "megatron_training.pretrained_checkpoint": "Stands for `load` where that is unset",
    "megatron_training.skip_train": "True stands for `train_iters: 0`",
    "rl_config.partial_rollout_max_split": "N stands for `max_staleness: N - 1`",
}


def docstrings(fields: type[Section]) -> dict[str, str]:
    body = ast.parse(inspect.getsource(fields)).body[0].body
    return {
        field.target.id: " ".join(text.value.value.split())
        for field, text in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def choices(annotation) -> list[str]:
    """Empty unless the key takes nothing else."""
    kinds = [annotation] if get_origin(annotation) is Literal else get_args(annotation)
    kinds = [kind for kind in kinds if kind is not type(None)]
    return list(get_args(kinds[0])) if len(kinds) == 1 and get_origin(kinds[0]) is Literal else []


def rows(table: Table) -> Iterator[tuple[str, ...]]:
    parts = role.RoleConfig.model_fields.values()
    marks_of_all = [mark for part in parts if part.annotation is table.fields for mark in part.metadata]
    marks_of_all += ["neutral"] * (table.fields is profiling.ProfileSettings)
    for name, text in docstrings(table.fields).items():
        field = table.fields.model_fields[name]
        value, marks = field.get_default(call_default_factory=True), [*marks_of_all, *field.metadata]
        if isinstance(value, Section):  # it holds one key
            ((inner, value),) = value
            name = f"{name}.{inner}"
        meaning, _, described = text.removesuffix(".").partition(". Default: ")
        if options := choices(field.annotation):
            meaning += ". One of " + ", ".join(f"`{option}`" for option in options)
        default = described or ("unset" if value in (None, "", (), {}) else f"`{show(value)}`")
        may_change = "yes" if "neutral" in marks else "if the same" if "by content" in marks else "no"
        yield f"`{table.prefix}{name}`", default, meaning, may_change


def _markdown(heads, lines) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *lines))


def render() -> str:
    parts = [INTRODUCTION.strip()]
    for section, tables in SECTIONS.items():
        parts.append(f"## {section}")
        for table in tables:
            heads = ("Key", "Default", "Meaning", "May change")
            parts += [f"### {table.title}", f"See {table.pages}.", _markdown(heads, rows(table))]
    shorthands = [(f"`{key}`", text) for key, text in SHORTHANDS.items()]
    parts += [
        "## Stage, model and shorthands",
        _markdown(("Key", "Meaning"), shorthands),
        "## Keys of a model block",
    ]
    parts.append("These state a model's architecture, under Megatron's names. None has a default.")
    parts.append(", ".join(f"`{name}`" for name in ModelBlock.model_fields) + ".")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
