"""The keys of profiler_config."""

from typing import Literal

from mindspeed_rl_port.config.schema.section import Section
from mindspeed_rl_port.config.schema.values import Counts, Int, Size

FORWARD_STAGES = {
    "actor": "actor_compute_log_prob",
    "ref": "reference_compute_log_prob",
    "critic": "critic_compute_values",
    "reward": "reward_compute_score",
    "teacher": "teacher_compute_log_prob",
}
STAGES = ("all", "actor_generate", *FORWARD_STAGES.values(), "actor_update", "critic_update")


class ProfileSettings(Section):
    profile: bool = False
    """Switch the profiler on."""
    stage: Literal[*STAGES] = "all"  # type: ignore[valid-type]
    """The part of an iteration to trace. A stage that comes again in it gets numbered files."""
    profile_save_path: str | None = None
    """Where the traces go. Default: `profile` in the run folder."""
    profile_ranks: Literal["all"] | Counts = "all"
    """`all`, or a list of ranks."""
    profile_step_start: Size = 1
    """The first iteration to trace."""
    profile_step_end: Int = 2
    """The first iteration that is not traced. -1 is the end of the run."""
    profile_with_cpu: bool = True
    """Trace the host's activity."""
    profile_with_npu: bool = True
    """Trace the accelerator's activity, on any device."""
    profile_with_memory: bool = False
    """Record allocations."""
    profile_with_module: bool = False
    """Record the calling modules."""
    profile_record_shapes: bool = False
    """Record the inputs' shapes."""

    mstx: bool = False
    """Passed to Ascend's profiler only."""
    profile_analysis: bool = False
    """Passed to Ascend's profiler only."""
    profile_export_type: Literal["text", "db"] = "text"
    """Passed to Ascend's profiler only."""
    profile_level: Literal["level_none", "level0", "level1", "level2"] = "level0"
    """Passed to Ascend's profiler only."""

    def covers(self, rank: int, iteration: int) -> bool:
        on_rank = self.profile_ranks == "all" or rank in self.profile_ranks
        has_ended = 0 <= self.profile_step_end <= iteration
        return self.profile and on_rank and iteration >= self.profile_step_start and not has_ended


class ProfilerConfig(Section):
    integrated: ProfileSettings = ProfileSettings()
