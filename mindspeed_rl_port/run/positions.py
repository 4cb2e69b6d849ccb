"""Warns of samples that are longer than a model was made for. Imports no torch."""

import json
from collections.abc import Mapping
from pathlib import Path

from mindspeed_rl_port.config.mindspeed.model_blocks import has_block, hf_config_from_block
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families import text_fields
from mindspeed_rl_port.families.shape import Fields
from mindspeed_rl_port.storage.adapter_folder import model_config


def beyond_positions(
    config: Config, architectures: Mapping[str, Fields], longest: int | None = None
) -> list[str]:
    """`longest` is the longest example, if the data has been read. In RL that is a prompt."""
    tokens, fix = longest or config.max_sample_tokens, "megatron_training.seq_length"
    if config.on_policy:
        with_response = tokens + config.max_response_tokens
        tokens = min(with_response, config.max_sample_tokens)
        response = "generate_config.sampling_config.max_tokens"
        fix = "rl_config.max_total_response_length" if config.rl.has_agent else response
        fix += " or rl_config.max_prompt_length"
    role_by_limit = {_positions(fields): name for name, fields in reversed(list(architectures.items()))}
    return [
        f"Warning: a sample {'has' if longest and not config.on_policy else 'may have'} {tokens:,} tokens, "
        f"but the {name}'s model was made for {limit:,} positions (max_position_embeddings), and is likely "
        f"to do badly beyond them. Lower {fix}, or use a model with a longer context."
        for limit, name in role_by_limit.items()
        if 0 < limit < tokens
    ]


def architectures_at_hand(config: Config) -> dict[str, Fields]:
    """Those that need no download. The start of a run explains a config.json that cannot be read."""
    found: dict[str, Fields] = {}
    for name, role in config.roles.items():
        file = model_config(Path(role.load).expanduser())
        if not file.is_file():
            from mindspeed_rl_port.data import hub  # its client is slow to import

            file = hub.cached_file(role.load, "model", "config.json") or file.parent / "hf/config.json"
        try:
            found[name] = text_fields(dict(json.loads(file.read_bytes())))
        except (OSError, ValueError, TypeError):
            found[name] = (has_block(role) and hf_config_from_block(role)) or {}
    return found


def _positions(fields: Fields) -> int:
    """0 if the model does not say. A scaling may be added to a config.json without raising its maximum."""
    stated = fields.get("max_position_embeddings") or 0
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) not in ("yarn", "linear", "dynamic"):
        return int(stated)
    return int(
        max(stated, (rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or stated))
    )
