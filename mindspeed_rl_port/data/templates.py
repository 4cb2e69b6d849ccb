"""Finds the format that `prompt_type` names: the chat template, plain text, or a named template."""

import os
from pathlib import Path
from typing import Any

from mindspeed_rl_port.config.files import reading
from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.config.service_tools import CODE_SCHEMA, SEARCH_SCHEMA
from mindspeed_rl_port.data.chat import ChatFormat
from mindspeed_rl_port.data.conversation import run_options
from mindspeed_rl_port.data.examples import Tokenizer
from mindspeed_rl_port.data.json_rows import read_json
from mindspeed_rl_port.data.qwen_format import CHATML_REPLY, TOOL_RESULT, QwenFormat, with_tools
from mindspeed_rl_port.data.released_chat import ReleasedFormat
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.data.slot_formats import CONTENT, SlotFormat, Template
from mindspeed_rl_port.data.writers import PlainWriter, TemplateWriter
from mindspeed_rl_port.errors import UserError

_USUAL_FILE = "configs/model/templates.json"  # where MindSpeed-RL keeps the ones that are built in here
_HELPFUL = "You are a helpful assistant."
_ASK_FOR_BOX = "The answer format must be: \\boxed{'The final answer goes here.'}\n"


def _chatml(before_question: str = "", after_turn: str = "", **changes: Any) -> Template:
    turn, reply = "<|im_start|>{}\n{}<|im_end|>\n".format, CHATML_REPLY
    settings: dict[str, Any] = {
        "format_system": [turn("system", CONTENT)],
        "format_user": [turn("user", before_question + CONTENT) + after_turn + reply],
        "format_observation": [turn("tool", CONTENT) + reply],
        "format_separator": ["\n"],
        "default_system": _HELPFUL,
    }
    return Template(**settings | changes, stop_words=["<|im_end|>"], replace_eos=True)


# The wording is that of Qwen's, DeepSeek-R1-Zero's and ReTool's published prompts, and must not change.
BUILT_IN = {
    "qwen": _chatml(),
    "qwen_math_r1": _chatml(
        default_system="Please reason step by step, and put your final answer within \\boxed{}."
    ),
    "qwen_r1": _chatml(
        "A conversation between User and Assistant. The user asks a question, and the Assistant solves it. "
        "The assistant first thinks about the reasoning process in the mind and then provides the user with "
        "the answer. The reasoning process and answer are enclosed within <think> </think> and <answer> "
        "</answer> tags, respectively, i.e., <think> reasoning process here </think><answer> answer here "
        "</answer>. Put your final answer within \\boxed{}.\n"
    ),
    "qwen_retool": _chatml(after_turn=_ASK_FOR_BOX, default_system=with_tools(_HELPFUL, [CODE_SCHEMA])),
    "qwen_search_tool": _chatml(
        after_turn=_ASK_FOR_BOX, default_system=with_tools(_HELPFUL, [SEARCH_SCHEMA])
    ),
    "qwen3": _chatml(
        default_system="",
        format_assistant=[CONTENT + "<|im_end|>\n"],
        format_observation=[f"<|im_start|>user\n{TOOL_RESULT.format(CONTENT)}<|im_end|>\n{CHATML_REPLY}"],
        format_separator=[],
        template_class="ReasoningTemplate",
    ),
}


def prompt_format(tokenizer: Tokenizer, settings: RowSettings, begun: Reading) -> ChatFormat:
    """A template with `replace_eos` changes the tokenizer's EOS, so that sampling and export follow it."""
    name, options = settings.prompt_type, run_options(settings)
    usual = ReleasedFormat if begun.every_row else ChatFormat
    if name is None:
        return usual(tokenizer, TemplateWriter(tokenizer, begun.now))
    template = None if name == "empty" else _find(name, settings.prompt_type_path)
    if options.pop("enable_thinking", False) and not (template and template.reasons):
        raise UserError(f"prompt_type={name} has no thinking mode. Use qwen3, or remove enable_thinking.")
    is_qwens = template is not None and template is BUILT_IN.get(name) and not begun.every_row
    if unread := options.keys() - ({"tools"} if is_qwens else set()):
        raise UserError(
            f"prompt_type={name} cannot take chat_template_kwargs.{min(unread)}. "
            "Remove it, or unset prompt_type to use the chat template."
        )
    if template is None:
        return usual(tokenizer, PlainWriter(tokenizer))
    if template.replace_eos:
        if not template.stop_words or template.stop_words[0] not in tokenizer.get_vocab():
            raise UserError(
                f"prompt_type={name} ends a reply with {template.stop_words[:1]}, which is no token of this "
                "tokenizer. Choose a template for this model, or unset prompt_type to use its own."
            )
        tokenizer.eos_token = template.stop_words[0]
    return (QwenFormat if is_qwens else SlotFormat)(tokenizer, template)


def _find(name: str, location: str | None) -> Template:
    """The user's file first, then ours."""
    path = Path(os.path.expanduser(location or ""))
    if name in BUILT_IN and (not location or (path == Path(_USUAL_FILE) and not path.exists())):
        return BUILT_IN[name]
    try:
        entries = {str(e.get("name")): e for _, e in read_json(path, lambda _: None) if isinstance(e, dict)}
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read prompt_type_path: {error}") from None
    if name not in entries and name not in BUILT_IN:
        raise UserError(f"{path} has no template '{name}'. It has {', '.join(entries) or 'none'}.")
    with reading(f"{path}, template '{name}'"):
        template = Template.model_validate(entries[name]) if name in entries else BUILT_IN[name]
    for key in ("format_system", "format_user", "format_assistant", "format_observation"):
        slots = getattr(template, key)
        if (slots or key in ("format_system", "format_user")) and CONTENT not in str(slots):
            raise UserError(f"{path}, template '{name}': {key} has no {CONTENT}, so the text would be lost.")
    return template
