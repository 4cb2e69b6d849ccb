"""Places curves on a chart. report_figures.html.jinja draws them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mindspeed_rl_port.tracking.history import Curve, Point, Reading

LEFT, RIGHT, TOP, BOTTOM = 56, 384, 8, 176  # of the plot, in an SVG of 400 by 200
MOST_DOTS = 40  # on a line; more show only under the pointer
MOST_TOOLTIPS = 400  # on a chart


def number(value: float) -> str:
    size = abs(value)
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(unit, 1e4) <= size < 1e12:
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.4g}".replace("e-0", "e-")


def with_error(value: float, error: float | None) -> str:
    if error is None:
        return number(value)
    two_digits = float(f"{error:.2g}")
    return f"{number(value)} ± {number(two_digits)}"


class Series(NamedTuple):
    name: str
    style: int  # chooses the colour and the dashes
    curve: Curve


class Line(NamedTuple):
    name: str
    style: int
    latest: Reading
    not_finite: int
    path: str
    band: str  # from the lowest to the highest value behind each point
    error_bars: str  # one standard error to each side
    dots: list[tuple[float, float, str]]  # x, y, tooltip
    shows_dots: bool


class Chart:
    def __init__(self, title: str, subtitle: str, series: Sequence[Series], last_iteration: int) -> None:
        points = [point for one in series for point in one.curve.points]
        low = min((min(p.low, p.mean - p.error) for p in points), default=0)
        high = max((max(p.high, p.mean + p.error) for p in points), default=0)
        if high - low <= 1e-3 * abs(high) or high - low < 1e-30:  # a constant, give or take rounding
            margin = max(abs(high) / 10, 1e-30) if high else 1
            low, high = low - margin, high + margin
        step = _round_step(high / 4 - low / 4)
        levels = [step * i for i in range(math.floor(low / step), math.ceil(high / step) + 1)]
        self._low, self._high, self._last = levels[0], levels[-1], max(last_iteration, 1)
        self._tooltip_every = math.ceil(len(points) / MOST_TOOLTIPS)
        self.title, self.subtitle = title, subtitle
        self.y_ticks = [(self._y(level), number(level)) for level in levels]
        iterations = range(0, self._last + 1, math.ceil(_round_step(self._last / 6)))
        self.x_ticks = [(self._x(iteration), number(iteration)) for iteration in iterations]
        self.lines = [self._line(*one) for one in series]

    def _line(self, name: str, style: int, curve: Curve) -> Line:
        placed = [(self._x((point.first + point.last) / 2), point) for point in curve.points]
        path = " ".join(f"{x},{self._y(point.mean)}" for x, point in placed)
        outline = [(x, p.high) for x, p in placed] + [(x, p.low) for x, p in reversed(placed)]
        is_averaged = any(point.low < point.high for point in curve.points)
        band = " ".join(f"{x},{self._y(value)}" for x, value in outline) if is_averaged else ""
        bars = "".join(self._error_bar(x, point) for x, point in placed if point.error)
        shows_dots = len(placed) <= MOST_DOTS
        dotted = placed if shows_dots else placed[:: self._tooltip_every]
        dots = [(x, self._y(point.mean), _tooltip(point)) for x, point in dotted]
        return Line(name, style, curve.latest, curve.not_finite, path, band, bars, dots, shows_dots)

    def _error_bar(self, x: float, point: Point) -> str:
        top, bottom = self._y(point.mean + point.error), self._y(point.mean - point.error)
        return f"M{x},{top}h-2h4h-2V{bottom}h-2h4"

    def _x(self, iteration: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * iteration / self._last, 1)

    def _y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - self._low) / (self._high - self._low), 1)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _tooltip(point: Point) -> str:
    mean = with_error(point.mean, point.error or None)
    if point.count == 1:
        return f"{point.first}: {mean}"
    return f"{point.first}-{point.last}: {mean} ({number(point.low)} to {number(point.high)})"
