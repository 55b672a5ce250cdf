"""Line charts, as the coordinates that page.jinja draws in SVG."""

import math
from dataclasses import dataclass, field
from functools import cached_property

Point = tuple[float, float, float]  # x, y, and the standard deviation of y

# The plot area within the SVG viewBox of page.jinja
_X_PIXEL_RANGE = (44, 328)
_Y_PIXEL_RANGE = (166, 10)


@dataclass(frozen=True)
class Line:
    name: str
    color_index: int  # the index of its row in the dataset group
    points: list[Point]


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    pixel_range: tuple[float, float]  # the positions of the first and the last tick

    def to_pixel(self, value: float) -> float:
        """Return the SVG coordinate of `value`."""
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        start, end = self.pixel_range
        return round(start + fraction * (end - start), 1)


def compute_ticks(values: list[float], min_step: float = 0) -> list[float]:
    """Return a few ticks that span `values`, spaced by 1, 2 or 5 times a power of ten and by at least `min_step`."""
    low, high = min(values), max(values)
    raw_step = max((high - low) / 5 or 1, min_step, 1e-4 * abs(high), 1e-12)
    magnitude = 10 ** math.floor(math.log10(raw_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= raw_step)
    first_multiple = math.floor(low / step)
    last_multiple = max(math.ceil(high / step), first_multiple + 1)
    return [multiple * step for multiple in range(first_multiple, last_multiple + 1)]


@dataclass
class Chart:
    title: str
    x_title: str
    lines: list[Line] = field(default_factory=list)
    show_markers: bool = False

    def add_line(self, name: str, color_index: int, points: list[Point]) -> None:
        """Add a line through the finite `points`, if there are any."""
        if finite_points := [point for point in points if all(map(math.isfinite, point))]:
            self.lines.append(Line(name, color_index, finite_points))

    @cached_property
    def x_axis(self) -> Axis:
        values = [x for line in self.lines for x, _, _ in line.points]
        return Axis(compute_ticks(values, min_step=1), _X_PIXEL_RANGE)

    @cached_property
    def y_axis(self) -> Axis:
        values = [bound for line in self.lines for _, y, std in line.points for bound in (y - std, y + std)]
        return Axis(compute_ticks(values), _Y_PIXEL_RANGE)
