"""The matrix's figures as Markdown."""

from benchmarks.matrix.worlds import SIZES
from benchmarks.tables import table

# The case that stands for discrete actions, and the one for a Box.
TYPICAL = ("manhattan_hazard + masking: lake", "halfspaces + lagrangian: ball, fixed")


def markdown(results):
    """Return each table that these results can fill."""
    parts = [_targets(results[key]) for key in ("targets", "endurance") if results.get(key)]
    if cells := [cell for cell in results.get("cells", ()) if "error" not in cell]:
        found = {(c["case"], c["interface"], c["size"], c["audit"]): c for c in cells}
        parts += ["### By component", _components(cells, found)]
        parts += ["### By interface", _interfaces(cells, found)]
    return "\n\n".join(parts)


def _targets(rows):
    lines = [
        (
            row["job"],
            row["figure"],
            row["target"],
            row["beside"],
            "met" if row["met"] else "**missed**",
        )
        for row in rows
    ]
    return table(("Job", "Measured", "Target", "Detail", "Verdict"), lines)


def _components(cells, found):
    head = ("Case", "Blocked", "`filter`", "Mean", "p99", "Mean, logged", "Mean, 10x problem")
    lines = []
    for case in dict.fromkeys(cell["case"] for cell in cells):
        one, logged, large, batch, wide = (
            found.get((case, *key), {})
            for key in (
                ("filter", "usual", False),
                ("filter", "usual", True),
                ("filter", "10x", False),
                ("filter_batch", "usual", False),
                ("filter_batch", "10x", False),
            )
        )
        figures = [one.get(key) for key in ("median_us", "mean_us", "p99_us")]
        figures += [logged.get("mean_us"), large.get("mean_us"), _per_row(batch), _per_row(wide)]
        blocked = f"{wide['blocked']:.0%}" if wide else ""
        lines.append((case, blocked, *map(_short, [*figures, wide.get("peak_kb")])))
    return table((*head, "A row of 100", "A row of 1,000", "Its peak, kB"), lines)


def _interfaces(cells, found):
    lines = []
    for name in dict.fromkeys(cell["interface"] for cell in cells):
        line, rows = [], ""
        for case in TYPICAL:
            by_size = [found.get((case, name, size, False), {}) for size in SIZES]
            logged = found.get((case, name, "usual", True), {})
            line += [" / ".join(_short(c["mean_us"]) for c in by_size if c)]
            line += [_short(by_size[1].get("p99_us")), _short(logged.get("mean_us"))]
            rows = rows or " / ".join(dict.fromkeys(f"{c['rows']:,}" for c in by_size if c))
        lines.append((f"`{name}`", rows, *line))
    return table(("Interface", "Rows", "Lake", "p99", "Logged", "Ball", "p99", "Logged"), lines)


def _per_row(cell):
    return cell["median_us"] / cell["rows"] if cell else None


def _short(figure):
    if figure is None:
        return ""
    return f"{float(f'{figure:.2g}'):,.0f}" if figure >= 10 else f"{figure:.2g}"
