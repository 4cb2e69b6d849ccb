"""The types that a tool class written for MindSpeed-RL or verl imports from them. The names are theirs."""

from typing import Any, Literal
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field


class _Open(BaseModel):
    """JSON Schema has many more keywords, such as `items`, and the model should see them."""

    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_Open):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Open):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Open):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()
    strict: bool = False


class OpenAIFunctionToolSchema(_Open):
    type: Literal["function"]
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class _Described:
    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it has no schema. Give its entry a tool_schema")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema


class SyncBaseTool(_Described):
    """MindSpeed-RL's. A subclass supplies `execute`."""

    def create(self, instance_id: str | None = None, **options: Any) -> str:
        return instance_id or str(uuid4())

    def release(self, instance_id: str, **options: Any) -> None:
        """There is nothing to free."""


class AsyncBaseTool(_Described):
    """verl's. A subclass supplies `execute`."""

    async def create(self, instance_id: str | None = None, **options: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid4()), ToolResponse()

    async def release(self, instance_id: str, **options: Any) -> None:
        """There is nothing to free."""
