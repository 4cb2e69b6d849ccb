"""Delta nets against transformers, where a state or a convolution tail could go astray.

The tiny models decay slowly, so a token still weighs on those of later chunks.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mindspeed_rl_port.attention import delta
from mindspeed_rl_port.commands import verify
from mindspeed_rl_port.devices.delta_rule import Segments
from mindspeed_rl_port.models import delta_net
from mindspeed_rl_port.packing.layout import NONE
from mindspeed_rl_port.packing.sharing import with_sharing
from mindspeed_rl_port.packing.stream import build_stream
from mindspeed_rl_port.verify.batches import LADDER
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.verify.forest import ladder_batch
from tests.support.device_cases import OVERLAP, RECOMPUTE
from tests.support.tiny import VOCAB, Probe, assert_matches, make_config, model_folder, running_actor

DENSE = "qwen3_5_text"
ONE_MICRO_BATCH = {"max_prompt_length": 200, "use_dynamic_bsz": True, "max_packing_token_size": 4000}
# With its tail of 3, a segment of 61 tokens fills a chunk.
SHORT_AND_AROUND_A_CHUNK = [(length, [1]) for length in (1, 60, 2, 61, 3, 62, 64, 65, 126)]
SHORT_PARENTS = ladder_batch(VOCAB, 20, LADDER)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_the_ladder_has_parents_shorter_than_the_convolution():
    stream = build_stream(with_sharing(SHORT_PARENTS), remove_padding=True)
    assert stream.lengths[np.unique(stream.parents)[1:]].tolist() == [1, 1, 1, 2, 62]


@pytest.mark.parametrize(
    ("family", "model", "layout"),
    [
        (DENSE, {}, {}),
        # Rank 1's value heads start in the middle of a key head's, and rank 2 has a padded one.
        ("qwen3_next", {}, {"cp": 3, **RECOMPUTE}),
        slow(DENSE, {}, {"tp": 2, "cp": 2, "algo": "ulysses"}),
        slow("qwen3_next", {}, {"tp": 2, "sp": True, "cp": 2, "pp": 2, **RECOMPUTE}),
        slow(DENSE, {"linear_num_value_heads": 12}, {"tp": 2, "sp": True, "cp": 4, "algo": "hybrid"}),
        slow(
            DENSE, {"linear_num_key_heads": 1, "linear_num_value_heads": 2}, {"cp": 5}
        ),  # ranks with no head
        slow(DENSE, {"linear_conv_kernel_dim": 1}, {"cp": 2}),
        slow(DENSE, {"linear_conv_kernel_dim": 7}, {"dp": 2, "ddp_bucket_size": 500, **OVERLAP}),
    ],
    ids=str,
)
def test_short_segments_short_parents_and_lengths_around_a_chunk(family, model, layout):
    folder, groups = model_folder(family, **model), SHORT_AND_AROUND_A_CHUNK
    assert_matches(folder, groups, 1, episodes=SHORT_PARENTS, rl=ONE_MICRO_BATCH, **layout)


@pytest.mark.slow
def test_a_replica_and_a_context_rank_with_no_token():
    assert_matches(model_folder(DENSE), [(2, [1])], dp=2, cp=3, ddp_bucket_size=500, **OVERLAP)


class SeesTheKernel(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        layer = self.engines["actor"].chunks[0].decoder.layers[0].self_attention
        self._heads, rule = set(), layer.kernel.rule
        layer.kernel = replace(layer.kernel, rule=lambda *x: self._heads.add(x[2].shape[1]) or rule(*x))

    def heads_seen(self):
        return self._heads


def test_under_ring_attention_too_a_rank_holds_only_its_share_of_the_heads():
    with running_actor(make_config(model_folder(DENSE), cp=2, algo="ring"), SeesTheKernel) as actor:
        actor.infer(ragged_batch([(9, [9])], VOCAB))
        assert actor.group.call_all("heads_seen") == [{4}, {4}]


class Planted(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        self.plant()


class StateCrossesSamples(Planted):
    """Each root starts from the final state of the one before it. Its convolution is right."""

    def plant(self):
        def leaking(kernel, levels, *inputs):
            def rule(*arguments):
                *rows, initial, segments = arguments
                if initial is not None:
                    return kernel.rule(*arguments)
                outputs, states = [], [None]
                for own in zip(*(x.split(segments.lengths) for x in rows), strict=True):
                    alone = Segments((len(own[0]),), segments.heads, segments.place)
                    output, state = kernel.rule(*own, states[-1], alone)
                    outputs, states = [*outputs, output], [*states, state]
                return torch.cat(outputs), torch.cat(states[1:])

            return delta.through_forest(replace(kernel, rule=rule), levels, *inputs)

        delta_net.through_forest = leaking


class LostTail(Planted):
    """A child's convolution sees only so many of its ancestors' tokens. Its state is right."""

    def kept(self, parent_length):
        return 0

    def plant(self):
        with_tails = delta._with_tails

        def losing(lengths, parents, tail):
            tokens, depths = with_tails(lengths, parents, tail)
            for own, parent in zip(tokens, parents, strict=True):
                own[: max(tail - self.kept(lengths[parent]), 0)] = NONE
            return tokens, depths

        delta._with_tails = losing


class TailOfTheParentAlone(LostTail):
    def kept(self, parent_length):
        return parent_length


class StateWithoutGradient(Planted):
    def plant(self):
        def detached(kernel, levels, *inputs):
            def rule(*arguments):
                output, final = kernel.rule(*arguments)
                return output, final.detach()

            return delta.through_forest(replace(kernel, rule=rule), levels, *inputs)

        delta_net.through_forest = detached


@pytest.mark.parametrize(
    ("worker", "tiny", "first_check"),
    [
        (StateCrossesSamples, True, "log-probs"),
        (LostTail, True, "log-probs"),
        slow(StateCrossesSamples, False, "log-probs"),
        slow(LostTail, False, "log-probs"),
        slow(TailOfTheParentAlone, True, "log-probs"),
        slow(StateWithoutGradient, True, "gradients"),
        slow(Probe, True, None),
    ],
)
def test_verify_catches_a_planted_fault(capsys, worker, tiny, first_check):
    assert verify.run(make_config(model_folder(DENSE)), tiny, worker) == bool(first_check)
    expected = f"MISMATCH, first in update 1: {first_check}" if first_check else "this layout matches"
    assert expected in capsys.readouterr().out
