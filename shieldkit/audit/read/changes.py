"""What a replay found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from shieldkit.audit.read.log import Damage
from shieldkit.audit.read.naming import Naming


@dataclass(frozen=True)
class Change:
    """A logged step that the new config decides differently.

    Attributes:
        kind: `"newly_blocked"`, `"newly_allowed"` or `"replaced_differently"`.
        file: The file that holds the step's record.
        line: Its line there. `run`, `env`, `episode`, `step`, `observation` and `proposed` are the
            record's own.
        before: The logged `status`, the `action` released, and the `reasons` and `error`.
        after: The same under the new config.
    """

    kind: str
    file: str
    line: int
    run: str
    env: int
    episode: int
    step: int
    observation: Any
    proposed: Any
    before: dict[str, Any]
    after: dict[str, Any]


@dataclass
class Replay:
    """What a config would have decided at the logged steps.

    Attributes:
        replayed: The steps that were decided again.
        newly_blocked: Those that passed, and now do not.
        newly_allowed: Those that did not pass, and now do.
        replaced_differently: Those still blocked, but with another action or status.
        blocked_by: The newly blocked steps, by the constraint that blocks them.
        allowed_by: The newly allowed steps, by the constraint that used to block them.
        skipped: The logged steps that could not be decided again, by reason.
        allowed_if_unchanged: The steps that were skipped for want of a constraint's state, and
            would be newly allowed if the constraints that keep state cost what the log says.
        violations: The real violations in the log.
        violations_blocked: Those at whose step the config would have executed something else.
        updates: The logged updates that were made to the new shield too.
        complete: Whether every decision of every run was logged, read and decided again.
        chain: The `status` of a `Verification` without a key. A broken log is not complete.
        changes: The first few changes of each kind.
        damage: The lines that could not be read.
        notes: What limits these figures, in words.
        naming: The new shield's names for observations and actions.
    """

    replayed: int = 0
    newly_blocked: int = 0
    newly_allowed: int = 0
    replaced_differently: int = 0
    blocked_by: dict[str, int] = field(default_factory=dict)
    allowed_by: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)
    allowed_if_unchanged: int = 0
    violations: int = 0
    violations_blocked: int = 0
    updates: int = 0
    complete: bool = True
    chain: str = "unchained"
    changes: list[Change] = field(default_factory=list)
    damage: Damage = field(default_factory=Damage)
    notes: list[str] = field(default_factory=list)
    naming: Naming = field(default_factory=Naming)

    @property
    def changed(self) -> int:
        """How many steps are decided differently, in any of the three ways."""
        return self.newly_blocked + self.newly_allowed + self.replaced_differently

    def as_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` prints it."""
        fields = {key: value for key, value in asdict(self).items() if key != "naming"}
        return {"changed": self.changed} | fields
