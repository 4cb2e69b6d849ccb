"""A metric's history, in a size that does not grow with the run."""

import math
from dataclasses import dataclass

MOST_POINTS = 200


@dataclass(frozen=True)
class Point:
    """A metric over the iterations `first` to `last`."""

    first: int
    last: int
    count: int
    total: float
    low: float
    high: float

    @property
    def mean(self) -> float:
        return self.total / self.count

    def __add__(self, later: "Point") -> "Point":
        low, high = min(self.low, later.low), max(self.high, later.high)
        return Point(self.first, later.last, self.count + later.count, self.total + later.total, low, high)


class Curve:
    """Neighbours merge as the run grows. Each point keeps its extremes, so a spike stays visible."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.latest = math.nan
        self.not_finite = 0
        self._per_point = 1

    def add(self, iteration: int, value: float) -> None:
        self.latest = value
        if not math.isfinite(value):
            self.not_finite += 1
            return
        point = Point(iteration, iteration, 1, value, value, value)
        if len(self.points) == MOST_POINTS and self.points[-1].count == self._per_point:
            self.points = [a + b for a, b in zip(self.points[::2], self.points[1::2], strict=True)]
            self._per_point *= 2
        if self.points and self.points[-1].count < self._per_point:
            point = self.points.pop() + point
        self.points.append(point)

    @property
    def total(self) -> float:
        return sum(point.total for point in self.points)
