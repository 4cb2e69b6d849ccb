"""The keys of megatron_training that hold for the whole run."""

from typing import Annotated, Literal

from pydantic import Field

from mindspeed_rl_port.config.schema.section import ByContent, Neutral, Section
from mindspeed_rl_port.config.schema.values import Count, NonNegative, Positive, Seed, Size


class SavingSettings(Section):
    """Saving, resuming and faults."""

    save: Neutral[str] = ""  # unset: runs/<config name>
    resume: Neutral[Literal["auto", "never", "allow_changes"]] = "auto"
    # These two matter only when `load` names a checkpoint and `save` holds none yet.
    finetune: Neutral[bool] = True
    no_load_optim: Neutral[bool] = False

    save_interval: Neutral[Count] = 0  # iterations. 0: off
    save_interval_minutes: Neutral[NonNegative] = 30.0  # 0: off
    keep_checkpoints: Neutral[Size] = 2  # besides the best by evaluation
    metric_for_best_checkpoint: Neutral[str | None] = None  # unset: eval/score, or else eval/loss
    no_save_optim: Neutral[bool] = False
    async_save: Neutral[bool] = True  # training goes on while a copy on the host is written
    exit_duration_in_mins: Neutral[Positive | None] = None

    max_restarts: Neutral[Count] = 3  # in a row, with no new checkpoint in between
    hang_timeout_minutes: Neutral[Positive] = 120.0


class RunConfig(SavingSettings):
    global_batch_size: Size = 32
    train_iters: Neutral[Count] = 100
    seed: Seed = 1234
    device: Neutral[Literal["auto", "cpu", "cuda", "npu"]] = "auto"
    hardware: Neutral[str | None] = None
    npu_deterministic: Neutral[bool] = False  # on every device, despite its name

    eval_interval: Neutral[Count] = 0
    eval_iters: Neutral[Count | None] = None

    dpo_loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    dpo_label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    ref_model: ByContent[str | None] = None
    refer_model_iter: ByContent[Count | None] = None  # of a per-rank ref_model. None: its newest
