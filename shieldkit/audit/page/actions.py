"""Proposed against executed actions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from shieldkit.audit.encoding import restored_action
from shieldkit.audit.page.charts import LARGEST, Chart
from shieldkit.audit.page.samples import Samples
from shieldkit.audit.read.naming import Naming
from shieldkit.audit.read.steps import MISFITS
from shieldkit.errors import ShieldError
from shieldkit.spaces import MixedActions
from shieldkit.spaces.labels import Label
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.names import locate
from shieldkit.spaces.trees import Array
from shieldkit.transitions.layout import space_from

_MOST_CHOICES, _MOST_ELEMENTS, _MOST_DOTS = 12, 4, 1500


def charts(found: Samples, verb: str) -> list[Chart]:
    """Return a table of counts for each discrete axis, or a plot for each continuous one."""
    labels = Naming.of(found.start).action
    if found.pairs:
        return [_choices(labels[0].title if labels else "", found.pairs, verb, 230)]
    space = found.start["action_space"] if found.start else {"type": "Box"}
    try:
        pairs, titles, amounts = _elements(found.sample, space)
        titles = _named(titles, labels, space)
    except (*MISFITS, AssertionError, ShieldError):  # there are none, or they were edited
        return []
    usable = np.asarray((np.abs(pairs) < LARGEST).all(axis=1))
    alike = (
        not amounts.any() and "spaces" not in space and len(np.unique(space.get("nvec", 2))) == 1
    )
    if alike and pairs.shape[2] > _MOST_ELEMENTS:  # a fleet, whose members one table can pool
        changed = pairs.swapaxes(1, 2)[usable & (pairs[:, 0] != pairs[:, 1])].astype(int)
        title = f"the changes on all {pairs.shape[2]} axes"
        title += f", in a sample of {len(pairs):,}" * (len(pairs) < found.replaced)
        return [_choices(title, Counter(map(tuple, changed)), verb, 290)] if len(changed) else []
    moves = np.abs(np.diff(np.where(usable[:, None], pairs, 0.0), axis=1))[:, 0]
    changes = (moves > 0 if "spaces" in space else moves).sum(axis=0)  # parts share no unit
    shown_elements = min(_MOST_ELEMENTS, max(1, int(np.count_nonzero(changes))))
    elements = sorted(np.argsort(-changes, kind="stable")[:shown_elements].tolist())
    side = 260 if len(elements) == 1 else 200
    drawn, continuous = [], amounts[elements].any()
    for element in elements:
        points, title = pairs[usable[:, element], :, element], titles[element]
        if len(points) and amounts[element]:
            shown = np.linspace(0, len(points) - 1, min(len(points), _MOST_DOTS)).astype(int)
            drawn.append(_scatter(title, points[shown], verb, side))
        elif len(points):
            drawn.append(_choices(title, Counter(map(tuple, points.astype(int))), verb, side))
    shown_most = min(len(pairs), _MOST_DOTS) if continuous else len(pairs)
    notes = {
        f"A sample of {shown_most:,} out of {found.replaced:,}.": shown_most < found.replaced,
        f"The {len(elements)} of {pairs.shape[2]} elements that changed most.": len(elements)
        < pairs.shape[2],
        "On the dashed line, an element was left as proposed.": continuous,
    }
    for chart in drawn[-1:]:
        chart.caption = " ".join(note for note, applies in notes.items() if applies)
    return drawn


def _elements(sample: list[Any], described: Any) -> tuple[Array, list[str], Array]:
    """Return pairs of flat actions [N, 2, n], each element's title, and which are not choices."""
    if "spaces" not in described:
        pairs = np.array(sample, float).reshape(len(sample), 2, -1)
        titles = [f"action[{element}]" for element in range(pairs.shape[2])]
        return pairs, titles, np.full(len(titles), described.get("type") == "Box")
    space = MixedActions(space_from(described))
    actions = (restored_action(action, space.space) for pair in sample for action in pair)
    pairs = space.flatten_each(actions, "the action").reshape(len(sample), 2, -1)
    titles = []
    for path, columns in space.layout.columns.items():
        name = "".join(f"[{key}]" if type(key) is int else f".{key}" for key in path)
        name = name[1:] if name.startswith(".") else f"action{name}"
        width = columns.stop - columns.start
        titles += [name] if width == 1 else [f"{name}[{element}]" for element in range(width)]
    return pairs, titles, ~space.switches


def _named(titles: list[str], labels: tuple[Label, ...], described: Any) -> list[str]:
    """Return the elements' titles, with the names and units that the run gave them."""
    named = list(titles)
    with suppress(*MISFITS, AssertionError):  # the start record was edited
        layout = Layout(space_from(described)) if labels else None
        for label in labels:
            if layout is not None and (found := locate(layout, label.place)):
                for at, column in enumerate(columns := found[1].ravel().tolist()):
                    name = label.name if len(columns) == 1 else f"{label.name}[{at}]"
                    named[column] = label._replace(name=name).title
    return named


def _choices(title: str, pairs: Mapping[Any, int], verb: str, side: float) -> Chart:
    totals: Counter[int] = Counter()
    for pair, count in pairs.items():
        totals.update(dict.fromkeys(pair, count))
    shown = sorted(choice for choice, _ in totals.most_common(_MOST_CHOICES))
    size = len(shown)
    cell = min(40.0, max(side / size, 25.0))
    chart = Chart(title, cell * size, cell * size, verb, "proposed")
    for axis in (chart.axes.xaxis, chart.axes.yaxis):
        axis.set_ticks(range(size), map(str, shown))
    if size < len(totals):
        chart.caption = f"The {size} most frequent of {len(totals):,} actions."
    counts = np.array([[pairs.get((row, column), 0) for column in shown] for row in shown])
    edges = np.arange(size + 1) - 0.5
    chart.heat_map(
        edges, edges, counts, 0 * counts, lambda r, c: f"proposed {shown[r]}, {verb} {shown[c]}"
    )
    chart.axes.invert_yaxis()
    return chart


def _scatter(title: str, points: Array, verb: str, side: float) -> Chart:
    chart = Chart(title, side, side, "proposed", verb)
    chart.background()
    # The diagonal spans all the values, and so gives both axes the same range.
    ends = [points.min(), points.max()]
    chart.style(chart.axes.plot(ends, ends, "--", linewidth=0.75)[0], "diagonal")
    chart.style(chart.axes.plot(*points.T, "o", markersize=2.7)[0], "dots")
    return chart
