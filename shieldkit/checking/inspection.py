"""Findings about the constraints themselves."""

from __future__ import annotations

from collections.abc import Iterator

from shieldkit.checking.report import Finding
from shieldkit.decision import Status
from shieldkit.errors import blame
from shieldkit.shield import Shield


def declared(shield: Shield) -> Iterator[Finding]:
    """Yield what can be told without taking a step."""
    for constraint in shield.constraints:
        label = f"constraint {constraint.name!r}"
        try:
            told = list(constraint.findings())
        except Exception as error:
            yield Finding("fault", str(blame(label, error)))
        else:
            yield from (Finding("constraint", f"{label}: {text}") for text in told)
    if len(ahead := _unaware(shield)) > 1:
        yield Finding(
            "composition",
            f"{' and '.join(map(repr, ahead))} each look ahead, and their guarantees do not "
            "compose: each may block the escape that another counts on. Name all the bad outcomes "
            "in one constraint",
        )


def caveats(shield: Shield) -> Iterator[str]:
    """Yield the notes on soft constraints that gave way, and on rules beside a look-ahead."""
    ahead = _unaware(shield)
    others = [c.name for c in shield.constraints if not (c.looks_ahead or c.name in shield.soft)]
    if relaxed := shield.stats.by_status[Status.RELAXED]:
        yield (
            f"soft constraints gave way in {relaxed:,} of {shield.stats.decisions:,} decisions, "
            "where they could not hold beside the others"
        )
    if ahead and others:
        yield (
            f"{ahead[0]!r} counts on later actions that {', '.join(map(repr, others))} may block; "
            "a conflict shows as a dead end"
        )


def _unaware(shield: Shield) -> list[str]:
    """Name the hard constraints that look ahead, unless one keeps a way out that suits all."""
    ahead = [c for c in shield.constraints if c.looks_ahead and c.name not in shield.soft]
    return [] if any(c.rolls_out or c.composes for c in ahead) else [c.name for c in ahead]


def observed(shield: Shield) -> Iterator[Finding]:
    """Yield the constraints that the shield's counts show to be idle, or impossible to meet."""
    stats = shield.stats
    verified = stats.by_status[Status.PASSED] + stats.by_status[Status.CORRECTED]
    relaxed = stats.by_status[Status.RELAXED]
    for constraint in shield.constraints:
        name, total = constraint.name, stats.decisions
        # An equality rejects nearly every proposal too, but it is met by their replacements.
        met = verified if name in shield.soft else verified + relaxed
        if not met and stats.by_constraint[name] == total:
            yield Finding(
                "blocks_everything",
                f"constraint {name!r} rejected all {total:,} proposals, and no action was found in "
                "their place; a rule returns True to allow, and a cost <= 0 is safe",
            )
        elif verified + relaxed and not stats.by_constraint[name]:
            yield Finding(
                "never_fires",
                f"constraint {name!r} rejected none of {total:,} proposals: it is wrong, is not "
                "needed, or guards a place that takes more steps or a policy of yours to reach",
            )
