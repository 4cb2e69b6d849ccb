"""Places curves on a chart. report.html.jinja draws them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from mindspeed_rl_port.tracking.history import Curve, Point

LEFT, RIGHT, TOP, BOTTOM = 56, 384, 8, 176  # of the plot, in an SVG of 400 by 200
MOST_DOTS = 40


def number(value: float) -> str:
    size = abs(value)
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(unit, 1e4) <= size < 1e12:
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.4g}".replace("e-0", "e-")


class Line(NamedTuple):
    name: str
    latest: float
    not_finite: int
    path: str
    band: str  # from the lowest to the highest value behind each point
    dots: list[tuple[float, float, str]]  # x, y, tooltip


class Chart:
    def __init__(self, title: str, curves: Mapping[str, Curve], last_iteration: int) -> None:
        points = [point for curve in curves.values() for point in curve.points]
        low, high = min((p.low for p in points), default=0), max((p.high for p in points), default=0)
        if high - low <= 1e-3 * abs(high) or high - low < 1e-30:  # a constant, give or take rounding
            margin = max(abs(high) / 10, 1e-30) if high else 1
            low, high = low - margin, high + margin
        step = _round_step(high / 4 - low / 4)
        levels = [step * i for i in range(math.floor(low / step), math.ceil(high / step) + 1)]
        self._low, self._high, self._last = levels[0], levels[-1], max(last_iteration, 1)
        self.title = title
        self.few_points = all(len(curve.points) <= MOST_DOTS for curve in curves.values())
        self.y_ticks = [(self._y(level), number(level)) for level in levels]
        iterations = range(0, self._last + 1, math.ceil(_round_step(self._last / 6)))
        self.x_ticks = [(self._x(iteration), number(iteration)) for iteration in iterations]
        self.lines = [self._line(name, curve) for name, curve in curves.items()]

    def _line(self, name: str, curve: Curve) -> Line:
        placed = [(self._x((point.first + point.last) / 2), point) for point in curve.points]
        outline = [(x, p.high) for x, p in placed] + [(x, p.low) for x, p in reversed(placed)]
        dots = [(x, self._y(point.mean), _tooltip(point)) for x, point in placed]
        path = " ".join(f"{x},{y}" for x, y, _ in dots)
        band = " ".join(f"{x},{self._y(value)}" for x, value in outline)
        return Line(name, curve.latest, curve.not_finite, path, band, dots)

    def _x(self, iteration: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * iteration / self._last, 1)

    def _y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - self._low) / (self._high - self._low), 1)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _tooltip(point: Point) -> str:
    if point.count == 1:
        return f"{point.first}: {number(point.mean)}"
    return f"{point.first}-{point.last}: {number(point.mean)} ({number(point.low)} to {number(point.high)})"
