"""The run's chat format as agents use it: what it can write, and how its model writes a call."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from mindspeed_rl_port.agents.calls import BEGIN_ALL, DEEPSEEK, HERMES, SYNTAXES, Syntax
from mindspeed_rl_port.agents.transcripts import Transcriber
from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.chat import ChatFormat
from mindspeed_rl_port.data.conversation import Conversation, run_options
from mindspeed_rl_port.data.encoder import shared_length
from mindspeed_rl_port.data.examples import Prompt, Tokenizer
from mindspeed_rl_port.data.messages import Message
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.data.templates import prompt_format
from mindspeed_rl_port.data.writers import PlainWriter
from mindspeed_rl_port.errors import UserError

QUESTION = {"role": "user", "content": "?"}
_PROBE = "probe907182"  # a word that no template has of its own
_SCHEMA = {"name": _PROBE, "description": "?", "parameters": {"type": "object", "properties": {}}}
_FUNCTION = {"name": "name", "arguments": {"key": "value"}}
_CALL = {"id": "123456789", "type": "function", "function": _FUNCTION}
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": _PROBE, "name": "name", "tool_call_id": _CALL["id"]}


class Template:
    """It learns what the format can write by trying it. All episodes of a run share one."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: RowSettings,
        reading: Reading,
        stop_ids: Collection[int],
        tool_parser_format: str | None = None,
    ) -> None:
        self.tokenizer, self.stop_ids = tokenizer, frozenset(stop_ids)
        self.options = run_options(settings)
        self._name = f"prompt_type={settings.prompt_type}" if settings.prompt_type else "The chat template"
        if settings.prompt_type or tokenizer.chat_template:
            self._format = prompt_format(tokenizer, settings, reading)
        else:  # built-in and preprocessed rows need no template
            self._format, self._name = ChatFormat(tokenizer, PlainWriter(tokenizer)), "Plain text"
        self.transcriber = Transcriber(tokenizer)

        self._write_calls = None  # into the content, where the template does not write them
        self.syntax = self._own_syntax()
        if tool_parser_format == "hermes" and self.syntax is not HERMES:
            self.syntax, self._write_calls = HERMES, HERMES.write
        elif not self.syntax and not settings.prompt_type and BEGIN_ALL in str(tokenizer.chat_template):
            # V3's and R1-distill's write calls only beside a null content, which transformers removes.
            self.syntax, self._write_calls = DEEPSEEK, DEEPSEEK.write
        self._writes_schemas = _PROBE in self._try([], tools=[{"type": "function", "function": _SCHEMA}])
        self._writes_results = _PROBE in self._try([_CALLER, _RESULT])
        thinker = {"role": "assistant", "content": "!", "reasoning_content": _PROBE}
        self.takes_reasoning = _PROBE in self._try([thinker], enable_thinking=True)

    def check(self, prompt: Prompt, uses_tools: bool) -> list[str]:
        """Notices for start-up, from one of the run's rows. It raises UserError if tools cannot work."""
        if uses_tools:
            self._check_writes_calls()
        if not prompt.messages:
            return [
                "The rows are preprocessed, so an episode starts with no messages. A conversation that is "
                "empty or starts with a reply continues the row's prompt, and any other stands alone."
                + " The tools' schemas are not added, so the prompt itself must describe them."
                * uses_tools
            ]
        if uses_tools and not self._writes_schemas:
            if not any(m["role"] == "system" for m in prompt.messages) and "<tools>" not in prompt.text:
                raise self._no_schemas("the tools")
            return [f"{self._name} does not write the tools' schemas, so the prompt must describe each tool."]
        return []

    def write(self, messages: list[Message], options: Mapping[str, Any]) -> list[str]:
        """The pieces of the text that asks for a reply. It refuses what the format would leave out."""
        tools = options.get("tools", ())
        if tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
            self._check_writes_calls()
        pieces = self._pieces(messages, options)
        for tool in () if self._writes_schemas else tools:
            if (name := str(tool.get("function", tool).get("name"))) not in "".join(pieces):
                raise self._no_schemas(f"the tool {name!r:.60}")
        return pieces

    def _pieces(self, messages: list[Message], options: Mapping[str, Any]) -> list[str]:
        messages = list(map(self._with_calls_inside, messages))
        return self._format.prompt_pieces(Conversation(messages, options))

    def _with_calls_inside(self, message: Message) -> Message:
        if not self._write_calls or "tool_calls" not in message:
            return message
        content = self._write_calls(message["content"], [call["function"] for call in message["tool_calls"]])
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    def _try(self, after_question: list[Message], **options: Any) -> str:
        with suppress(UserError):
            return "".join(self._pieces([QUESTION, *after_question], self.options | options))
        return ""

    def _own_syntax(self) -> Syntax | None:
        """The one that reads back a call that the format has written."""
        asked, text = self._try([]), self._try([_CALLER, _RESULT])
        reply = text[self.transcriber.encoder.token_start(text, shared_length(asked, text)) :]
        readings = (reply, reply.partition("<|")[0])  # Llama's call is all of its turn, and must end with it
        return next((s for s in SYNTAXES for r in readings if s.parse(r).functions == [_FUNCTION]), None)

    def _check_writes_calls(self) -> None:
        if not self.syntax:
            raise UserError(
                f"{self._name} does not write tool calls in a form that can be read back: Qwen's, Llama 3's, "
                "GLM's or DeepSeek's. Set megatron_training.prompt_type=qwen if the model uses <|im_start|>, "
                "or give the tokenizer a chat template that writes tool_calls."
            )
        if not self._writes_results:
            raise UserError(
                f"{self._name} leaves out a tool's result. Set megatron_training.prompt_type=qwen if the "
                "model uses <|im_start|>, or give the tokenizer a chat template that writes the role 'tool'."
            )

    def _no_schemas(self, what: str) -> UserError:
        return UserError(
            f"{self._name} does not write tools' schemas, so the model would not know of {what}. Name and "
            "describe each tool in megatron_training.system_prompt, or use a template that writes them."
        )
