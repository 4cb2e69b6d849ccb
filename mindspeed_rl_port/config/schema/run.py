"""The keys of megatron_training that hold for the whole run."""

from typing import Annotated, Literal

from pydantic import Field

from mindspeed_rl_port.config.schema.section import ByContent, Neutral, Section
from mindspeed_rl_port.config.schema.values import Count, NonNegative, Positive, Seed, Size


class SavingSettings(Section):
    """Saving, resuming and faults."""

    save: Neutral[str] = ""
    """The run folder. Default: `runs/NAME`, after the config."""
    resume: Neutral[Literal["auto", "never", "allow_changes"]] = "auto"
    """What to do with a checkpoint in `save`: go on if the run is the same, start over, or go on anyway."""
    finetune: Neutral[bool] = True
    """Take only the weights of another run's checkpoint in `load`. False continues that run."""
    no_load_optim: Neutral[bool] = False
    """With `finetune: false`, leave out that run's optimizer state."""

    save_interval: Neutral[Count] = 0
    """Save every so many iterations. 0 is off."""
    save_interval_minutes: Neutral[NonNegative] = 30.0
    """Save when this long has passed since the last save. 0 is off."""
    keep_checkpoints: Neutral[Size] = 2
    """How many of the latest checkpoints stay, besides the best by evaluation."""
    metric_for_best_checkpoint: Neutral[str | None] = None
    """The metric that picks the best checkpoint. Default: `eval/score`, or else `eval/loss`."""
    no_save_optim: Neutral[bool] = False
    """Save only the weights. Resuming then starts Adam afresh, and is not exact."""
    async_save: Neutral[bool] = True
    """Training goes on while a checkpoint is written from a copy in host memory."""
    exit_duration_in_mins: Neutral[Positive | None] = None
    """Save and exit with status 0 before this long has passed."""

    max_restarts: Neutral[Count] = 3
    """How often in a row dead workers are restarted, with no new checkpoint in between."""
    hang_timeout_minutes: Neutral[Positive] = 120.0
    """A call to the workers that takes longer ends the run, with each rank's stack."""


class RunConfig(SavingSettings):
    global_batch_size: Size = 32
    """The prompts of one iteration. For DPO it counts pairs, and for SFT examples."""
    train_iters: Neutral[Count] = 100
    """The number of iterations. Each takes one or more optimizer steps."""
    seed: Seed = 1234
    """Every random draw follows from it: the data's order, sampling, and weights that are not loaded."""
    device: Neutral[Literal["auto", "cpu", "cuda", "npu"]] = "auto"
    """`auto` takes this machine's accelerators, or else a running Ray cluster's, or else the CPU."""
    hardware: Neutral[str | None] = None
    """What `msrl plan` assumes: `A2`, `A3`, `A100`, `H100`, `H200`, or a size such as `32GiB`."""
    npu_deterministic: Neutral[bool] = False
    """Use deterministic kernels. Despite its name, it works on every device."""

    eval_interval: Neutral[Count] = 0
    """Iterations between evaluations. With 0, only the first and the last weights are evaluated."""
    eval_iters: Neutral[Count | None] = None
    """Evaluate at most this many times `global_batch_size` rows. Default: all rows."""

    dpo_loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """DPO's loss."""
    dpo_label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    """The share of DPO's preferences that are taken to be wrong. Only `sigmoid` has it."""
    ref_model: ByContent[str | None] = None
    """The reference's weights. Default: the actor's `load`."""
    refer_model_iter: ByContent[Count | None] = None
    """The iteration to take, if `ref_model` is a per-rank checkpoint. Default: its newest."""
