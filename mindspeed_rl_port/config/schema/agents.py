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
    """Plain functions that the model may call, each as `file.py:name` or `module:name`."""
    environment: str | None = None
    """A class as TRL's `environment_factory` takes it. Each episode gets one object."""
    multi_turn_enable: bool = False
    """Use the tools of `tool_config_path`."""
    tool_config_path: ByContent[str | None] = None
    """A tool file of MindSpeed-RL or verl, or a file of MCP servers."""
    tool_parser_format: Literal["hermes"] | None = None
    """Read and write calls in Qwen's way. Default: as the template writes them."""
    max_tool_calls: Size = 16
    """The rounds of calls in an episode. The reply after the last is the answer, and its calls do not run."""
    max_parallel_calls: Size | None = None
    """The calls that run in one round. The model is told that the others did not. Default: all."""
    max_tool_response_length: Size | None = None
    """The characters of one result. Default: all."""
    tool_response_truncate_side: Literal["left", "right", "middle"] = "middle"
    """`left` keeps the start, `right` the end, and `middle` both. verl swaps the first two."""
    tool_concurrency: Neutral[Size] = 128
    """Calls of each tool at once, over all episodes. A tool file may set a tool's own."""
    tool_timeout: Neutral[Positive] = 300.0
    """Seconds for one call, `reset` or `get_reward`. Waiting for a place does not count."""

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools or self.environment or self.multi_turn_enable)


class AgentSettings(ToolSettings):
    agent: str | None = None
    """Your own `agent(messages, row, policy)`, as `file.py:name` or `module:name`."""
    max_total_response_length: Size | None = None
    """The tokens that may follow a prompt in an episode, results included.
    Default: 4 x `max_tokens`, and 2048 at least."""
    episode_timeout: Neutral[Positive | None] = None
    """Seconds from an episode's start, with its waits for the sampler. Past it, the episode has failed."""
    episode_concurrency: Neutral[Size | None] = None
    """Episodes at once. Lower it if each holds something scarce. Default: all of a batch."""
    endpoint_host: Neutral[str] = "127.0.0.1"
    """The address on which the OpenAI-style endpoint listens."""
    endpoint_port: Neutral[Annotated[Count, Field(lt=2**16)]] = 0
    """The endpoint's port. 0 takes any that is free."""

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
