"""The settings and the schemas of the built-in tools, which call a code sandbox and a retrieval service."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, PositiveInt

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _schema(name: str, description: str, argument: str, kind: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {argument: kind}, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


# Models were trained on these as they stand, `item` for `items` included, so they must not change.
CODE_SCHEMA = _schema(
    "code_interpreter",
    "A tool for executing code.",
    "code",
    {"type": "string", "description": "The code to execute."},
)
SEARCH_SCHEMA = _schema(
    "search",
    "Searches the web for relevant information based on the given query.",
    "query_list",
    {
        "type": "array",
        "item": {"type": "string"},
        "description": "A list of fully-formed semantic queries. "
        "The tool will return search results for each query.",
    },
)


class ServiceSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")
    usual_schema: ClassVar[dict[str, Any]]

    type: Literal["native"] = "native"
    enable_global_rate_limit: bool = True
    rate_limit: PositiveInt = 10
    num_workers: PositiveInt = 10

    @property
    def calls_at_once(self) -> int:
        """One process makes all calls here, so one limit is enough."""
        return self.rate_limit if self.enable_global_rate_limit else self.num_workers


class SandboxSettings(ServiceSettings):
    usual_schema = CODE_SCHEMA

    sandbox_fusion_url: HttpUrl
    default_timeout: Seconds = 30
    default_language: str = "python"
    memory_limit_mb: int = 1024


class ReToolSettings(SandboxSettings):
    """A sandbox that also prints the code's last expression."""


class SearchSettings(ServiceSettings):
    usual_schema = SEARCH_SCHEMA

    retrieval_service_url: HttpUrl
    topk: PositiveInt = 3
    timeout: Seconds = 30
    rate_limit: PositiveInt = 120
    num_workers: PositiveInt = 120


SERVICE_TOOLS: dict[str, type[ServiceSettings]] = {  # by `class_name`
    "mindspeed_rl.tools.sandbox_fusion_tool.SandboxFusionTool": SandboxSettings,
    "mindspeed_rl.tools.retool.ReTool": ReToolSettings,
    "mindspeed_rl.tools.search_tool.SearchTool": SearchSettings,
    "verl.tools.sandbox_fusion_tools.SandboxFusionTool": SandboxSettings,
    "verl.tools.search_tool.SearchTool": SearchSettings,
    "recipe.retool.retool.CustomSandboxFusionTool": ReToolSettings,
}
