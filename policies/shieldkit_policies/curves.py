"""Learning curves as a PNG."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shieldkit.files import atomic_write
from shieldkit.spaces.trees import Array
from shieldkit_policies.episodes import Episode, as_array

_MOST_POINTS = 2000
_MOST_LABELS = 10


def draw_curves(
    path: str | os.PathLike[str],
    title: str,
    histories: Mapping[str, Sequence[Episode]],
    counts_violations: bool = True,
) -> None:
    """Plot each history's return, violations and the shield's part against the steps taken."""
    figure = Figure(figsize=(8, 7), layout="constrained")
    returns, harm, shield = figure.subplots(3, sharex=True, height_ratios=(2, 1, 1))
    window = int(np.clip(max(map(len, histories.values())) // 20, 1, 100))
    for label, episodes in histories.items():
        columns = dict(zip(Episode._fields, as_array(episodes).T, strict=True))
        shown = np.unique(np.linspace(0, len(episodes), _MOST_POINTS, endpoint=False).astype(int))
        shown = np.append(shown, len(episodes) - 1) if episodes else shown[:0]
        steps, style = columns["step"][shown], ".-" if len(episodes) < 20 else "-"
        smooth = _trailing_sums(columns["total_reward"], window)
        smooth /= _trailing_sums(np.ones(len(episodes)), window)
        (line,) = returns.plot(steps, smooth[shown], style, label=label)
        if counts_violations:
            harm.plot(steps, columns["violations"].cumsum()[shown], style, color=line.get_color())
        lengths = _trailing_sums(columns["length"], window)
        for name, dashes in (("interventions", "-"), ("restricted", ":")):
            share = 100 * _trailing_sums(columns[name], window) / lengths
            shield.plot(steps, share[shown], dashes, color=line.get_color(), label=name)

    returns.set_title(title, parse_math=False)
    returns.set_ylabel("return" if window == 1 else f"return, mean of {window} episodes")
    if len(histories) <= _MOST_LABELS:
        returns.legend(loc="lower right")
    if not any(histories.values()):
        returns.text(0.5, 0.5, "no episode ended", ha="center", transform=returns.transAxes)
    harm.set_ylabel("violations so far")
    harm.set_ylim(-0.05 * (top := max(1.0, harm.get_ylim()[1])), top)
    harm.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    if not counts_violations:
        harm.text(0.5, 0.5, "not counted", ha="center", transform=harm.transAxes)
        harm.set_yticks([])
    shield.set(xlabel="steps", ylabel="% of steps", ylim=(-5, 105))
    shield.legend(handles=shield.lines[:2], loc="upper right", ncols=2)
    for axes in (returns, harm, shield):
        axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _trailing_sums(values: Array, window: int) -> Array:
    sums: Array = values.cumsum()
    sums[window:] = sums[window:] - sums[:-window]
    return sums
