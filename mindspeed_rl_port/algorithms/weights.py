"""Each token's weight in a mini-batch's loss, fixed before the batch is split."""

from collections.abc import Container, Sequence

from mindspeed_rl_port.packing.sample import Sample


def weighted(
    samples: Sequence[Sample], token_level: bool, fixed_length: int = 0, left_out: Container[int] = ()
) -> list[Sample]:
    """The samples with each token's weight in the loss, and its share of the means over tokens.

    Dr. GRPO divides by a fixed length. Samples at the places `left_out` still count in the others' weights.
    """
    lengths = [sample.num_scored for sample in samples]
    if fixed_length:
        weights = [1 / (len(lengths) * fixed_length)] * len(lengths)
    elif token_level:
        weights = [1 / sum(lengths)] * len(lengths)
    else:
        responses = sum(length > 0 for length in lengths)
        weights = [1 / (responses * max(length, 1)) for length in lengths]
    kept = [place for place in range(len(samples)) if place not in left_out]
    share = 1 / sum(lengths[place] for place in kept)
    return [samples[place].with_targets(weight=weights[place], share=share) for place in kept]
