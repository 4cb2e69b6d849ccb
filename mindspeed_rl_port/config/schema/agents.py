"""The keys of rl_config on agents and their tools."""

from typing import Annotated, Literal

from pydantic import Field

from mindspeed_rl_port.config.schema.section import ByContent, Neutral, Section
from mindspeed_rl_port.config.schema.values import Count, Names, Positive, Size

SWITCHES = ("agent", "tools", "environment", "multi_turn_enable")  # without one, an episode is one turn
DEFAULT_RESPONSES_PER_EPISODE, SMALLEST_DEFAULT_EPISODE = 4, 2048


class ToolSettings(Section):
    """What only the tool loop reads."""

    tools: Names = ()
    environment: str | None = None
    multi_turn_enable: bool = False  # MindSpeed-RL's and verl's switch for the file below
    tool_config_path: ByContent[str | None] = None
    tool_parser_format: Literal["hermes"] | None = None  # unset: as the template writes calls
    max_tool_calls: Size = 16  # rounds of calls
    max_parallel_calls: Size | None = None
    max_tool_response_length: Size | None = None  # characters
    tool_response_truncate_side: Literal["left", "right", "middle"] = "middle"
    tool_concurrency: Neutral[Size] = 128  # calls of each tool at once
    tool_timeout: Neutral[Positive] = 300.0

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools or self.environment or self.multi_turn_enable)


class AgentSettings(ToolSettings):
    agent: str | None = None
    max_total_response_length: Size | None = None  # unset, with an agent: 4 x max_tokens, and 2048 at least
    episode_timeout: Neutral[Positive | None] = None
    episode_concurrency: Neutral[Size | None] = None
    endpoint_host: Neutral[str] = "127.0.0.1"
    endpoint_port: Neutral[Annotated[Count, Field(lt=2**16)]] = 0  # 0: any that is free

    @property
    def has_agent(self) -> bool:
        """Whether an episode may have several turns."""
        return bool(self.agent) or self.uses_tools

    @property
    def scorer(self) -> str:
        """The name under which an episode's own reward stands beside the verifiers'."""
        return "agent" if self.agent else "environment"

    @property
    def agent_functions(self) -> list[tuple[str, str]]:
        """The user's code, each name with its key."""
        named = [
            ("agent", self.agent),
            ("environment", self.environment),
            *(("tools", t) for t in self.tools),
        ]
        return [(key, name) for key, name in named if name]
