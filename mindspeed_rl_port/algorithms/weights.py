"""Each token's weight in a mini-batch's loss, fixed before the batch is split."""

from collections.abc import Sequence


def token_weights(lengths: Sequence[int], token_level: bool, fixed_length: int | None = None) -> list[float]:
    """One weight per response, for each of its tokens. Dr. GRPO divides by a fixed length."""
    if fixed_length:
        return [1 / (len(lengths) * fixed_length)] * len(lengths)
    if token_level:
        return [1 / sum(lengths)] * len(lengths)
    responses = sum(length > 0 for length in lengths)
    return [1 / (responses * max(length, 1)) for length in lengths]
