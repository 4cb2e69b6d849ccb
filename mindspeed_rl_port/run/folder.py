"""The start and the end of a run in its folder: what it resumes, and what it exports."""

from functools import partial
from pathlib import Path

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.memory.disk import disk_warnings
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.resuming import check_same_run, origins
from mindspeed_rl_port.run.stopping import how_to_resume
from mindspeed_rl_port.storage.checkpoints import Checkpoint, list_checkpoints
from mindspeed_rl_port.storage.ownership import exported_iteration, folder_for_evaluation
from mindspeed_rl_port.storage.run_folder import RunFolder
from mindspeed_rl_port.weights.adapter_export import export_adapter, export_merged
from mindspeed_rl_port.weights.export import export


def open_folder(job: Job) -> RunFolder:
    """Refuses a checkpoint of a different run, before anything in the folder has changed."""
    config, settings = job.config, job.config.run
    if continued := job.continued:
        if continued.iteration >= settings.train_iters:
            raise UserError(
                f"With finetune: false this run continues {continued.path}, which is at iteration "
                f"{continued.iteration} already. Raise train_iters, or set finetune: true to take only its "
                "weights."
            )
        check_same_run(job, continued)
    if settings.metric_for_best_checkpoint and not job.examples.valid:
        raise UserError(
            "metric_for_best_checkpoint is set, but no rows are held out to evaluate. "
            "Set megatron_training.valid_data_path, or give data_path a validation share with split."
        )
    kept = [Path(path) for role in config.roles.values() for path in (role.load, role.tokenizer_name_or_path)]
    kept += [Path(source.location) for source in job.sources.values()]  # the base of an adapter
    options = settings.resume, config.rl.use_tensorboard, kept, partial(check_same_run, job)
    return RunFolder(settings.save, config.to_yaml(), *options, note=job.note, lora=config.actor.has_adapters)


def open_evaluation_folder(job: Job) -> RunFolder:
    config = job.config
    path = folder_for_evaluation(Path(config.run.save).expanduser().absolute())
    folder = RunFolder(path, config.to_yaml(), resume="never", tensorboard=False, note=job.note)
    folder.mark_as_evaluation()
    job.note_inputs()
    job.note(f"Evaluating {config.actor.load} on {len(job.examples.valid)} held-out rows. Writing to {path}")
    return folder


def final_checkpoint(job: Job, folder: RunFolder) -> Checkpoint | None:
    last = folder.checkpoint
    return last if last and last.iteration >= job.config.run.train_iters and not last.unfinished else None


def introduce(job: Job, folder: RunFolder, device: str) -> None:
    config, examples, ranks = job.config, job.examples, job.config.actor.layout.num_ranks
    saved = sum(checkpoint.size for checkpoint in list_checkpoints(folder.path)[0])
    job.note(*disk_warnings(config, job.shapes, folder.path, saved))
    job.note_inputs()
    if config.run.no_save_optim:
        job.note("no_save_optim: checkpoints hold no optimizer state, so resuming will not be exact.")
    job.note(
        f"{config.algorithm.upper()} on {config.actor.load}: {ranks} {device} rank(s), "
        f"{len(examples.train)} training rows, {len(examples.valid)} held out. Writing to {folder.path}"
    )
    if teacher := config.roles.get("teacher"):
        job.note(f"The teacher is {teacher.load}, with distill_coef {config.rl.distill_coef:g}.")


def conclude(job: Job, folder: RunFolder) -> None:
    if not (last := final_checkpoint(job, folder)):
        job.note(f"Stopped ahead of exit_duration_in_mins. {how_to_resume(job.config)}")
        return
    kinds = ["adapter", "hf"] if job.config.actor.has_adapters else ["hf"]
    if any(exported_iteration(folder.path, kind) != last.iteration for kind in kinds):
        job.display.phase("export")
        _export(job, folder, last)
    if job.config.actor.has_adapters:
        job.note(
            f"Saved the adapter to {folder.path / 'adapter'}, and the merged model to {folder.path / 'hf'}"
        )
    else:
        job.note(f"Saved the model to {folder.path / 'hf'}")


def _export(job: Job, folder: RunFolder, last: Checkpoint) -> None:
    actor, source = last.path / "actor", job.sources["actor"]
    if not job.config.actor.has_adapters:
        with folder.replacing_weights(last.iteration) as draft:
            export(actor, draft)
        return
    # A finished run may be exported again after its base has moved.
    is_moved = last.state["origins"] != origins(job.config) or job.config.actor.lora_base_model
    with folder.replacing_weights(last.iteration, "adapter") as draft:
        export_adapter(actor, draft, source.location if is_moved else "")
    with folder.replacing_weights(last.iteration) as draft:
        export_merged(str(folder.path / "adapter"), draft, job.note)
    if source.checkpoint or source.per_rank or source.drawn:
        job.note(
            f"{source.location} is not a Hugging Face model, so PEFT and vLLM cannot put adapter/ on it. "
            "They can open hf/."
        )
