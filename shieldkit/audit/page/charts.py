"""Matplotlib charts as inline SVG, which take their colours from the page's style sheet."""

from __future__ import annotations

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise, product

import matplotlib.style
from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from shieldkit.audit.read.phrases import brief
from shieldkit.errors import printable
from shieldkit.spaces.trees import Array

#: Values beyond this are left off the charts, so that their differences stay finite.
LARGEST = 1e100
_PIXELS_PER_INCH = 96  # as in CSS
_STYLE = {
    "svg.fonttype": "none",  # text stays text, and the browser draws it
    "svg.hashsalt": "shieldkit",  # so that a log always gives the same page
    "text.parse_math": False,
    "font.family": "DejaVu Sans",
    "font.size": 8.25,
    "axes.formatter.limits": (-5, 7),
    "axes.axisbelow": True,
    "xtick.bottom": False,
    "ytick.left": False,
}


@contextmanager
def drawing() -> Iterator[None]:
    """Within this, charts are made and rendered apart from the user's own Matplotlib settings."""
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts are used
        yield


class Chart:
    """A plot area of `width` by `height` pixels.

    Attributes:
        most: The count that a heat map's darkest shade stands for.
        crossed: Whether a real violation is marked.
    """

    def __init__(self, title: str, width: float, height: float, x_label: str, y_label: str) -> None:
        self.title, self.caption, self.most, self.crossed = title, "", 0, False
        self._width, self._height = width, height
        self._figure = Figure((width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH), frameon=False)
        self.axes = self._figure.add_axes((0, 0, 1, 1))
        self.axes.set(xlabel=printable(brief(x_label)), ylabel=printable(brief(y_label)))
        self.axes.set_frame_on(False)
        self._groups: dict[str, str] = {}  # the opening tag of each styled artist, by its id

    def style(self, artist: Artist, css_class: str, tip: str = "") -> None:
        """Give an artist a class of the style sheet, and the text that shows under the pointer."""
        name = f"styled_{len(self._groups)}"
        artist.set(gid=name, clip_on=False, in_layout=False)
        title = Markup("<title>{}</title>").format(printable(brief(tip))) if tip else ""
        self._groups[name] = f'<g class="{css_class}">{title}'

    def cross(self, x: float, y: float, tip: str) -> None:
        self.style(self.axes.plot(x, y, "x", markersize=4.5, markeredgewidth=1.5)[0], "cross", tip)
        self.crossed = True

    def heat_map(
        self, xs: Array, ys: Array, counts: Array, crosses: Array, name: Callable[[int, int], str]
    ) -> None:
        """Draw `counts` [rows, columns] between the edges `xs` and `ys`, and mark the `crosses`.

        The shade grows with the square root, so that rare places still show.
        """
        axes, self.most = self.axes, int(counts.max())
        axes.set(xlim=(xs[0], xs[-1]), ylim=(ys[0], ys[-1]))
        roomy = self._width >= 25 * counts.shape[1] and self._height >= 14 * counts.shape[0]
        self.background()
        if roomy:
            self.style(axes.vlines(xs, ys[0], ys[-1], zorder=2), "gap")
            self.style(axes.hlines(ys, xs[0], xs[-1], zorder=2), "gap")
        cells = product(enumerate(pairwise(ys)), enumerate(pairwise(xs)))
        for (row, (bottom, top)), (column, (left, right)) in cells:
            width, height = right - left, top - bottom
            if count := int(counts[row, column]):
                shade = 0.16 + 0.84 * math.sqrt(count / self.most)
                cell = axes.add_artist(Rectangle((left, bottom), width, height, alpha=shade))
                self.style(cell, "heat", f"{name(row, column)}: {count:,}")
                if roomy:
                    label = axes.text(left + width / 2, bottom + height / 2, _short(count))
                    label.set(ha="center", va="center")
                    self.style(label, "count strong" if shade > 0.62 else "count")
            if crosses[row, column]:
                along = 0.82 if roomy and count else 0.5  # in the corner, if a count is shown
                tip = f"{name(row, column)}: {crosses[row, column]:,} real violation(s)"
                self.cross(left + along * width, bottom + along * height, tip)

    def background(self) -> None:
        area = Rectangle((0, 0), 1, 1, transform=self.axes.transAxes, zorder=0)
        self.style(self.axes.add_artist(area), "empty")

    def svg(self) -> Markup:
        """Return the `<svg>` element. Matplotlib escapes the labels, and `style` the tips."""
        file = io.StringIO()
        self._figure.savefig(file, format="svg", bbox_inches="tight", pad_inches=0.04)
        svg = "<svg" + file.getvalue().partition("<svg")[2]
        # These two belong to a file of its own, and have no place within a page.
        svg = re.sub(r"<(metadata|style)\b.*?</\1>", "", svg, flags=re.DOTALL)
        # Colours go from within tags, so that the style sheet gives them, in light or dark.
        svg = re.sub(r"\b(fill|stroke): #\w+;?(?=[^<>]*>)", "", svg)
        svg = re.sub(r'<g id="([\w.]+)">', lambda group: self._groups.get(group[1], "<g>"), svg)
        return Markup(" ".join(svg.split()))


def _short(count: int) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.{int(count < 9.95 * size)}f}{suffix}"
    return str(count)
