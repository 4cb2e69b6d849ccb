"""What a sample carries for each token reaches the model on that token's rank, in that token's row."""

from dataclasses import replace

import numpy as np
import pytest

from mindspeed_rl_port.verify.compare import ragged_batch
from tests.support.tiny import GROUPS, VOCAB, Probe, make_config, model_folder, running_actor


def inputs_for(tokens, positions):
    return {
        "routes": np.stack([tokens, positions + 1], axis=1).astype(np.uint8).reshape(-1, 1, 2),
        "half": tokens.astype(np.float16) / 2,
        "real": np.ones(len(tokens), bool),
    }


class Watching(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        self._seen = []
        for chunk in self.engines["actor"].chunks:
            chunk.register_forward_pre_hook(self._watch, with_kwargs=True)

    def _watch(self, module, args, named):
        packed = named["packed_seq_params"]
        if packed.num_real:  # not a filler
            inputs = {name: rows.numpy() for name, rows in packed.inputs.items()}
            self._seen.append(
                (packed.tokens.numpy(), packed.positions.numpy(), packed.segments.numpy() > 0, inputs)
            )

    def seen(self):
        return self._seen


@pytest.mark.parametrize(
    "layout",
    [
        {"cp": 4, "algo": "hybrid"},
        {"cp": 2, "pp": 2, "rl": {"use_remove_padding": False, "share_prompt": False}},
    ],
    ids=["hybrid, shared prompts", "ring, pipeline, padded"],
)
def test_inputs_are_split_with_the_tokens(layout):
    samples = []
    for sample in ragged_batch(GROUPS, VOCAB):
        tokens = np.concatenate([sample.prompt, sample.response[:-1]])
        samples.append(replace(sample, inputs=inputs_for(tokens, np.arange(len(tokens)))))
    with running_actor(make_config(model_folder(), **layout), Watching) as actor:
        actor.infer(samples)
        by_rank = actor.group.call_all("seen")
    assert all(by_rank)
    for tokens, positions, is_real, found in (batch for seen in by_rank for batch in seen):
        for name, expected in inputs_for(tokens, positions).items():
            expected[~is_real] = 0
            np.testing.assert_array_equal(found[name], expected, strict=True)
