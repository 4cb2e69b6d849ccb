"""A metric's history, in a size that does not grow with the run."""

import math
from dataclasses import dataclass
from typing import NamedTuple

MOST_POINTS = 200


class Reading(NamedTuple):
    """A metric at one iteration."""

    iteration: int
    value: float
    error: float | None = None  # the standard error, where one was logged


@dataclass(frozen=True)
class Point:
    """A metric over the iterations `first` to `last`."""

    first: int
    last: int
    count: int
    total: float
    low: float
    high: float
    error: float  # the largest standard error, or 0

    @property
    def mean(self) -> float:
        return self.total / self.count

    def __add__(self, later: "Point") -> "Point":
        low, high = min(self.low, later.low), max(self.high, later.high)
        count, total = self.count + later.count, self.total + later.total
        return Point(self.first, later.last, count, total, low, high, max(self.error, later.error))


class Curve:
    """Neighbours merge as the run grows. Each point keeps its extremes, so a spike stays visible."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.first: Reading | None = None
        self.latest = Reading(0, math.nan)
        self.highest: Reading | None = None
        self.not_finite = 0
        self._per_point = 1

    def add(self, iteration: int, value: float, error: float = math.nan) -> None:
        self.latest = reading = Reading(iteration, value, error if math.isfinite(error) else None)
        self.first = self.first or reading
        if not math.isfinite(value):
            self.not_finite += 1
            return
        if not self.highest or value > self.highest.value:
            self.highest = reading
        point = Point(iteration, iteration, 1, value, value, value, reading.error or 0)
        if len(self.points) == MOST_POINTS and self.points[-1].count == self._per_point:
            self.points = [a + b for a, b in zip(self.points[::2], self.points[1::2], strict=True)]
            self._per_point *= 2
        if self.points and self.points[-1].count < self._per_point:
            point = self.points.pop() + point
        self.points.append(point)

    @property
    def total(self) -> float:
        return sum(point.total for point in self.points)
