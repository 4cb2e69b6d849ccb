"""The planner against the engine."""

import pytest

from benchmarks.planned_memory import LAYOUTS, planned_and_measured
from mindspeed_rl_port.engine import offload
from mindspeed_rl_port.memory import rollout as sampler
from mindspeed_rl_port.memory import stage
from mindspeed_rl_port.models import heads
from mindspeed_rl_port.rollout.builtin import sampler as built_in
from mindspeed_rl_port.weights import stream

IN_EVERY_RUN = ("one rank", "PP2")


@pytest.mark.parametrize(
    "name", [name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
)
def test_the_update_is_within_15_percent_of_the_measured_peak(name):
    planned, measured = planned_and_measured(*LAYOUTS[name])
    assert planned == pytest.approx(measured, rel=0.15)


def test_the_planner_has_the_engines_working_sizes():
    for name in ("CHUNK_LOGITS", "ACCELERATOR_CHUNK_LOGITS", "MIN_CHUNK_COLUMNS"):
        assert getattr(stage, name) == getattr(heads, name)
    assert (stage.SWAP_ELEMENTS, sampler.BUCKET_BYTES) == (offload.SWAP_ELEMENTS, stream.BUCKET_BYTES)
    assert (sampler.CACHE_BYTES, sampler.MOST_ROWS) == (built_in.CACHE_BYTES, built_in.MOST_ROWS)
