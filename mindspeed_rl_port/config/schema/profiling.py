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
    stage: Literal[*STAGES] = "all"  # type: ignore[valid-type]
    profile_save_path: str | None = None  # None: `profile` in the run folder
    profile_ranks: Literal["all"] | Counts = "all"
    profile_step_start: Size = 1
    profile_step_end: Int = 2  # excluded; below 0: to the end of the run
    profile_with_cpu: bool = True
    profile_with_npu: bool = True  # any accelerator
    profile_with_memory: bool = False
    profile_with_module: bool = False
    profile_record_shapes: bool = False

    # Ascend's profiler only.
    mstx: bool = False
    profile_analysis: bool = False
    profile_export_type: Literal["text", "db"] = "text"
    profile_level: Literal["level_none", "level0", "level1", "level2"] = "level0"

    def covers(self, rank: int, iteration: int) -> bool:
        on_rank = self.profile_ranks == "all" or rank in self.profile_ranks
        has_ended = 0 <= self.profile_step_end <= iteration
        return self.profile and on_rank and iteration >= self.profile_step_start and not has_ended


class ProfilerConfig(Section):
    integrated: ProfileSettings = ProfileSettings()
