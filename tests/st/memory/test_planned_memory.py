"""The planner against the engine."""

import pytest

from benchmarks.planned_memory import LAYOUTS, planned_and_measured

IN_EVERY_RUN = ("one rank", "PP2")


@pytest.mark.parametrize(
    "name", [name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
)
def test_the_update_is_within_15_percent_of_the_measured_peak(name):
    planned, measured = planned_and_measured(*LAYOUTS[name])
    assert planned == pytest.approx(measured, rel=0.15)
