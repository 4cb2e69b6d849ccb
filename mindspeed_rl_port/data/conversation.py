"""All that a template is given for one row: the messages, the tools and the template's options."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.cells import is_filled, is_set
from mindspeed_rl_port.data.messages import Message, weight_of
from mindspeed_rl_port.data.tool_calls import schemas_in, structured
from mindspeed_rl_port.errors import UserError

# Arguments of apply_chat_template itself, which would not reach the template as options.
_RESERVED = """
    self conversation conversations messages chat_template add_generation_prompt continue_final_message
    tokenize sanitize_control_tokens padding truncation max_length return_tensors return_dict
    return_assistant_tokens_mask tokenizer_kwargs"""


class UnwritableError(UserError):
    """The row is dropped and counted, since nothing can be made of it under this template."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(f"{cause} {detail}".strip())
        self.cause, self.detail = cause, detail  # the cause is the same for all rows of a kind


class MarkedError(UnwritableError):
    """The data itself says not to learn the row, so any number of such rows may be dropped."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    options: Mapping[str, Any] = field(default_factory=dict)  # the template's keywords, `tools` among them
    # For start-up to count: how the text differs from what the row holds. Each follows "In 3 rows, ".
    findings: list[str] = field(default_factory=list)
    as_released: bool = False  # of a run that the first release began, which keeps the tokens that it had
    wants_findings: bool = True  # some of them cost a second writing

    def of(self, messages: list[Message]) -> Self:
        """Other messages of the same row."""
        return replace(self, messages=messages)

    def through_last_reply(self) -> Self:
        last = max(self.replies)
        if last + 1 < len(self.messages):
            self.findings.append("the messages after the last reply are left out.")
        return self.of(self.messages[: last + 1])

    @property
    def replies(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]

    def learned_replies(self) -> list[int]:
        if self.as_released:
            return self.replies
        weights = {index: weight_of(self.messages[index]) for index in self.replies}
        if not any(weight > 0 for weight in weights.values()):
            raise MarkedError("every reply is marked as not to be learned.")
        if set(weights.values()) - {0, 1}:
            self.findings.append("a reply has a weight other than 0 or 1. Any weight above 0 counts as 1.")
        return [index for index, weight in weights.items() if weight > 0]

    def check_unmarked(self, *pair: Message) -> None:
        """A pair is compared whole, so neither of its replies can go without a loss."""
        if not self.as_released and any(weight_of(reply) <= 0 for reply in pair):
            raise MarkedError("chosen or rejected is marked as not to be learned.")


def run_options(settings: RowSettings) -> dict[str, Any]:
    """The template's keywords for a row that brings none."""
    options, thinking = _checked(settings.chat_template_kwargs), settings.enable_thinking
    if thinking is not None and options.setdefault("enable_thinking", thinking) != thinking:
        raise UserError("enable_thinking and chat_template_kwargs.enable_thinking differ. Remove one.")
    return options


def row_options(keywords: Any, tools: Any, findings: list[str]) -> dict[str, Any]:
    """From a row's cells `chat_template_kwargs` and `tools`, either of which may be JSON text."""
    keywords = structured(keywords) if is_filled(keywords) else {}
    if not isinstance(keywords, dict):
        raise UserError(
            f'chat_template_kwargs must be an object, such as {{"enable_thinking": false}}: {keywords!r:.60}.'
        )
    options = _checked(keywords)
    if (schemas := schemas_in(tools) if is_filled(tools) else []) is None:
        findings.append("the column 'tools' is left out of the prompt, since it holds no JSON schemas.")
    return options | ({"tools": schemas} if schemas else {})


def _checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    options = {str(key): value for key, value in keywords.items() if is_set(value)}
    if options and (reserved := sorted(options.keys() & _RESERVED.split())):
        raise UserError(f"chat_template_kwargs cannot set {reserved[0]}, which is no option. Remove it.")
    if not isinstance(thinking := options.get("enable_thinking", False), bool):  # templates test `is false`
        raise UserError(f"chat_template_kwargs.enable_thinking must be true or false, not {thinking!r:.60}.")
    if (tools := options.pop("tools", None)) and (schemas := schemas_in(tools)):
        options["tools"] = schemas
    elif tools and schemas is None:
        raise UserError(f"chat_template_kwargs.tools must be a list of JSON schemas, not {tools!r:.60}.")
    return options
