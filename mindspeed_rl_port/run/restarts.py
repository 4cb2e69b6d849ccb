"""What a run does about a dead worker, and what it says when memory runs out."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import count
from typing import Any

from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.errors import RunError, WorkerDiedError, is_out_of_memory
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.stopping import how_to_resume
from mindspeed_rl_port.storage.checkpoints import DamagedError
from mindspeed_rl_port.storage.run_folder import RunFolder

_BATCH = "Lower rl_config.max_packing_token_size, or micro_batch_size where it is set"
_SHARD = "raise tensor_model_parallel_size or pipeline_model_parallel_size"
_SPLIT = f"{_SHARD}, or context_parallel_size for long sequences"
_MODEL = f"Set use_distributed_optimizer, or {_SHARD}"
_UPDATE = f"{_BATCH}; set recompute_granularity=full or use_distributed_optimizer; or {_SPLIT}"
_SAMPLING = "Lower generate_config.max_num_seqs, max_num_batched_tokens or sampling_config.max_tokens"
_LESS_MEMORY = {
    **dict.fromkeys(("update", "update_critic"), _UPDATE),
    **{role.phase: f"{_BATCH}; or {_SPLIT}" for role in ROLES.values()},
    **dict.fromkeys(("rollout", "resharding_to_infer"), _SAMPLING),
    "save": "Set megatron_training.async_save=false, which needs no copy on the host",
    "eval": f"{_SAMPLING}. {_BATCH}",
}


def with_restarts(job: Job, folder: RunFolder, cluster: Cluster, attempt: Callable[[bool], Any]) -> None:
    """Runs `attempt` again after a worker's death, as long as that leads to new checkpoints.

    Its argument says whether this is a restart.
    """
    restarts, most = 0, job.config.run.max_restarts
    for attempts in count():
        before = folder.checkpoint
        try:
            attempt(attempts > 0)
            return
        except DamagedError as error:
            folder.fall_back(error)  # raises if there is no checkpoint before it
            if not cluster.can_restart:
                raise RunError(f"The workers cannot start again here. {how_to_resume(job.config)}") from error
        except WorkerDiedError as error:
            if job.stopping.signal:  # torchrun signals the other ranks when one dies
                job.note(str(error))
                job.stopping.raise_if_signalled()
            restarts = 1 if folder.checkpoint is not before else restarts + 1
            allowed = most if cluster.can_restart else 0
            if restarts > allowed:
                tried = f"{most} restart(s) led to no new checkpoint. " if allowed else ""
                advice = f"\nIf memory ran out: {_less_memory(job)}" if error.may_be_memory else ""
                raise WorkerDiedError(
                    f"{error}\nThat was in phase {job.timer.phase}. {tried}"
                    f"{how_to_resume(job.config)}{advice}"
                ) from error
            job.note(f"{error}\nRestarting the workers ({restarts} of {most}).")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"Out of memory in phase {job.timer.phase}. {_less_memory(job)}\n"
                f"Change these first. {how_to_resume(job.config)}\nThe cause: {error}"
            ) from error
        finally:
            # If the signal has ended a running cluster too, Ray would look for it for a minute.
            with job.stopping.hurried() if cluster.is_on_ray else nullcontext():
                cluster.stop_groups()
        folder.rewind()
        job.timer.pop()


def _less_memory(job: Job) -> str:
    return f"{_LESS_MEMORY.get(job.timer.phase, _MODEL)}."
