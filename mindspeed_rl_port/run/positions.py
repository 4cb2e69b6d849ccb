"""Warns of samples that are longer than a model was made for. Imports no torch."""

from collections.abc import Mapping

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families.shape import Fields


def beyond_positions(
    config: Config, architectures: Mapping[str, Fields], longest: int | None = None
) -> list[str]:
    """`longest` is the longest example, if the data has been read. In RL that is a prompt."""
    tokens, fix = longest or config.max_sample_tokens, "megatron_training.seq_length"
    if config.on_policy:
        with_response = tokens + config.generate.sampling_config.max_tokens
        tokens = min(with_response, config.max_sample_tokens)
        fix = "generate_config.sampling_config.max_tokens or rl_config.max_prompt_length"
    role_by_limit = {_positions(fields): name for name, fields in reversed(list(architectures.items()))}
    return [
        f"Warning: a sample {'has' if longest and not config.on_policy else 'may have'} {tokens:,} tokens, "
        f"but the {name}'s model was made for {limit:,} positions (max_position_embeddings), and is likely "
        f"to do badly beyond them. Lower {fix}, or use a model with a longer context."
        for limit, name in role_by_limit.items()
        if 0 < limit < tokens
    ]


def _positions(fields: Fields) -> int:
    """0 if the model does not say. A scaling may be added to a config.json without raising its maximum."""
    stated = fields.get("max_position_embeddings") or 0
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) not in ("yarn", "linear", "dynamic"):
        return int(stated)
    return int(
        max(stated, (rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or stated))
    )
