"""From a log to a page."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import jinja2

from shieldkit.audit.page import actions, charts, maps, timelines, variables
from shieldkit.audit.page.courses import Course
from shieldkit.audit.page.samples import NO_REASON, Samples
from shieldkit.audit.read import phrases
from shieldkit.audit.read.explanation import aftermath
from shieldkit.audit.read.log import Log, Progress
from shieldkit.audit.read.naming import Naming
from shieldkit.audit.read.selection import Selection
from shieldkit.audit.read.sources import Source
from shieldkit.audit.read.summary import Summary, Tally
from shieldkit.errors import InvalidInput, printable
from shieldkit.files import atomic_write

_COLOURS = 6
_EPISODES = 6


def report(
    log: Source,
    out: str | os.PathLike[str] = "report.html",
    *,
    x: str | None = None,
    y: str | None = None,
    progress: Progress | None = None,
    **filters: Any,
) -> Path:
    """Write one self-contained page about a log, and return its path.

    The page has no scripts and makes no network requests. It shows interventions over time and by
    constraint, a heat map of where they happened, proposed against executed actions, and real
    violations. Counts are exact. Plots of array actions show a uniform sample.

    If the shield has names, the page also charts up to 8 variables of one environment over time.
    It draws the limits from rules in words that have no `when` and do not look back in time. Log
    `every_step` to get whole curves.

    Args:
        log: Files, folders or gzip files.
        out: The page to write. Its name must end in `.html`, so that it cannot replace a log.
        x: The heat map's horizontal axis. It is an element of the observation, such as `"soc"`,
            `"2"` or `"position.0"`, or one of `"step"`, `"episode"` and `"env"`. By default the
            map shows the environment's grid, or the first two elements of the observation.
        y: Its vertical axis.
        progress: Called now and then with the fraction that has been read.
        **filters: As for `summary`.
    """
    selection = Selection.of(filters)
    records = Log(log, selection.run, progress)
    target = Path(out).expanduser()
    real = target.resolve()
    if real.suffix.lower() not in (".html", ".htm") or real in map(Path.resolve, records.files):
        raise InvalidInput(f"the report could take the place of a log at {out}; name an .html file")
    tally, found = Tally(records, selection, _EPISODES), Samples(records, x, y)
    course = Course(records, selection)
    for record in records:
        course.add(record)
        if tally.add(record):
            found.add(record)
    course.finish()
    with charts.drawing():
        contents = _contents(records, tally.summary(), found, course)
        page = _template().render(contents, filters=selection.given())
    with atomic_write(target) as file:
        file.write(page.encode())
    return target


def _contents(log: Log, summary: Summary, found: Samples, course: Course) -> dict[str, Any]:
    names = [*summary.by_constraint, NO_REASON]
    styles = {name: f"c{min(rank, _COLOURS)}" for rank, name in enumerate(names)}
    styles[NO_REASON] = f"c{_COLOURS}"
    gathered: dict[str, list[str]] = {}
    for name in names:
        if name in found.names:
            gathered.setdefault(styles[name], []).append(name)
    layers = {
        style: (group[0] if len(group) == 1 else "others", [found.names[name] for name in group])
        for style, group in gathered.items()
    }
    shadow = 0 < summary.shadow_runs == len(summary.by_run)
    verb = "would execute" if shadow else "replacement" if summary.shadow_runs else "executed"
    bars = []
    if found.series:
        single = len(summary.by_run) == 1
        longest = max((row["decisions"] or 0 for row in summary.by_env), default=0) * single
        bars = [timelines.by_decision(found, layers, longest), timelines.by_clock(found, layers)]
    every_step = course.first is not None and log.logs_passes(course.first["run"])
    starts = list(log.starts.values())
    return {
        "summary": summary,
        "source": log.files[-1].name,
        "env_ids": list(dict.fromkeys(str(s["env_id"]) for s in starts if s.get("env_id"))),
        "styles": styles,
        "layers": layers,
        "timelines": [chart for chart in bars if chart],
        "course": course,
        "every_step": every_step,
        "variables": variables.charts(course, every_step),
        "places": maps.places(found),
        "actions": actions.charts(found, verb),
        "shadow": shadow,
        "verb": verb,
        "worst": found.worst(),
        "faults": found.faults,
        "naming": lambda record: Naming.of(log.starts.get(record["run"])),
        "foreign": found.foreign,
    }


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in ("brief", "change", "mapping", "moment", "percent", "place", "verdict"):
        environment.filters[name] = getattr(phrases, name)
    environment.filters["aftermath"] = aftermath
    environment.filters["whole"] = lambda count: "-" if count is None else f"{count:,}"
    return environment.get_template("report.html")


def _shown(value: Any) -> Any:
    """Round percentages, and spell out the control characters that escaping leaves as they are."""
    if isinstance(value, float):
        return f"{value:.2f}".rstrip("0").rstrip(".")
    return printable(phrases.brief(value)) if type(value) is str else value
