"""A chart as rectangles, dots and ticks in pixels, for the template to draw as SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

#: Values beyond this are left off the charts, so that their differences stay finite.
LARGEST = 1e100


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    style: str
    tip: str = ""
    opacity: float = 1.0
    label: str = ""


@dataclass
class Chart:
    """A plot area of `width` by `height`, with y growing downward, and room around it for axes.

    Attributes:
        x_ticks, y_ticks: Positions, with their labels.
        crosses: Positions of real violations, with their tips.
        diagonal: Whether to draw the line on which y equals x.
        scale: The least and the greatest count that the shades stand for.
    """

    title: str
    width: float
    height: float
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    dots: list[tuple[float, float]] = field(default_factory=list)
    crosses: list[tuple[float, float, str]] = field(default_factory=list)
    rules: bool = False
    diagonal: bool = False
    scale: tuple[int, int] | None = None
    caption: str = ""


def round_step(least: float) -> float:
    """Return the first of 1, 2, 5, 10, 20, ... or of their fractions that is at least this."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * 0.999999)


def number(value: float, step: float = 1.0) -> str:
    """Return a label with the digits that tell it from one `step` away."""
    if abs(value) >= 1e9 or step < 1e-6:
        return f"{value:.6g}"
    if step >= 1e5:
        return f"{value / 1e6:g}M" if value else "0"
    return f"{value + 0.0:,.{max(0, -math.floor(math.log10(step) + 1e-9))}f}"


def ticks(
    low: float,
    high: float,
    length: float,
    *,
    upward: bool = False,
    least_step: float = 0.0,
    label: Callable[[float, float], str] = number,
) -> list[tuple[float, str]]:
    """Return round values between `low` and `high`, placed along an axis of `length` pixels."""
    count = max(2.0, length / (26 if upward else 50))
    step = round_step(max((high - low) / count, least_step))
    placed = []
    for multiple in range(math.ceil(low / step), math.floor(high / step) + 1):
        along = (multiple * step - low) / (high - low) * length
        placed.append((length - along if upward else along, label(multiple * step, step)))
    return placed


def widened(low: float, high: float, margin: float) -> tuple[float, float]:
    """Return a range with a margin on each side, and some width even if it had none."""
    size = max(abs(low), abs(high))
    room = (high - low) * margin if high - low > max(1e-9 * size, 1e-100) else max(0.5, 0.05 * size)
    return low - room, high + room


def shaded(
    chart: Chart,
    shape: tuple[int, int],
    counts: Mapping[int, tuple[int, int]],
    name: Callable[[int, int], str],
) -> Chart:
    """Fill in the cells. The shade grows with the square root, so that rare places still show."""
    rows, columns = shape
    width, height = chart.width / columns, chart.height / rows
    roomy = width >= 25 and height >= 14
    gap = 1.0 if roomy else 0.0
    most = max(count for count, _ in counts.values())
    chart.scale = (1, most) if most > 1 else None
    if not roomy:
        chart.boxes.append(Box(0, 0, chart.width, chart.height, "empty"))
    for cell in range(rows * columns) if roomy else counts:
        row, column = divmod(cell, columns)
        count, violations = counts.get(cell, (0, 0))
        x, y = column * width, row * height
        area = x + gap, y + gap, width - 2 * gap, height - 2 * gap
        if roomy:
            chart.boxes.append(Box(*area, "empty", name(row, column)))
        if count:
            shade = 0.16 + 0.84 * math.sqrt(count / most)
            tip = f"{name(row, column)}: {count:,}"
            chart.boxes.append(Box(*area, "heat", tip, shade, _short(count) if roomy else ""))
        if violations:
            at = (x + width - 7, y + 7) if roomy and count else (x + width / 2, y + height / 2)
            chart.crosses.append((*at, f"{name(row, column)}: {violations:,} real violation(s)"))
    return chart


def _short(count: int) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.{int(count < 9.95 * size)}f}{suffix}"
    return str(count)
