"""Whether a log is as it was written."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from shieldkit.audit.read.breaks import Break
from shieldkit.audit.read.chains import Chains

#: How many breaks are listed. All are counted.
MAX_LISTED = 100
_EXIT_CODES = {"intact": 0, "broken": 1, "unfinished": 2, "unchained": 2}


@dataclass(frozen=True)
class Verification:
    """What a log's hash chains show. It is true only if the log is intact.

    Attributes:
        status: The first of these that applies:

            - `"broken"`: There is a break.
            - `"unchained"`: A run has no chain.
            - `"unfinished"`: A run is still going or was killed, or its end was cut off.
            - `"intact"`: Every chain is whole, and ends with its run's `end` record.
        breaks: The first breaks, in the order of the log.
        break_count: How many there are.
        runs: For each, its `run`, `records`, whether it is `finished` and `signed`, and its `head`.
        unchained: The runs that have no chain, since they were logged in format 1.
        torn: The lines that a killed process or a full disk cut short.
        notes: What this does not prove, in words.
    """

    status: str
    breaks: list[Break]
    break_count: int
    runs: list[dict[str, Any]]
    unchained: list[str]
    torn: int
    notes: list[str]

    @classmethod
    def of(cls, chains: Chains, only: str | None, keyed: bool, partial: bool) -> Verification:
        """Sum up chains that have been read to the end. `only` is one run's id."""
        found = chains.findings(only)
        runs = [
            {
                "run": run,
                "records": sum(stretch.size for stretch in chain.stretches) - chain.skipped,
                "finished": chain.ended,
                "signed": chain.signed,
                "head": str(chain.head),
            }
            for run, chain in chains.runs.items()
            if only in (None, run)
        ]
        unchained = sorted(run for run in chains.unchained if only in (None, run))
        torn = chains.torn if only is None else 0
        going = sum(not run["finished"] for run in runs)
        signed = any(run["signed"] for run in runs)
        states = {"broken": found, "unchained": unchained or not runs, "unfinished": going or torn}
        notes = {
            f"{len(unchained):,} run(s) have no chain, so nothing is known of them.": unchained,
            f"{going:,} run(s) have no end record: they are still going, were killed, or lost "
            "their last records.": going,
            f"{torn:,} line(s) were cut short, as a kill or a full disk leaves them.": torn,
            "What came before each run's first record here was not checked, nor was that record "
            "unless it is a start record.": partial,
            "The signatures were not checked; give the key.": signed and not keyed,
            "Nothing is signed, so only a head that was kept elsewhere shows that the log was not "
            "rewritten with new hashes.": runs and not signed and not keyed,
        }
        return cls(
            next((status for status, applies in states.items() if applies), "intact"),
            [finding.worded() for finding in found[:MAX_LISTED]],
            len(found),
            runs,
            unchained,
            torn,
            [note for note, applies in notes.items() if applies],
        )

    @property
    def heads(self) -> list[str]:
        """Each run's last record, to keep elsewhere and to give to a later `verify`."""
        return [run["head"] for run in self.runs]

    @property
    def exit_code(self) -> int:
        """The command's exit code: 0 if intact, 1 if broken, and otherwise 2."""
        return _EXIT_CODES[self.status]

    def warnings(self) -> list[str]:
        """Return the note that other tools add to their results, if the log is broken."""
        beginnings = sum(found.kind == "removed" and found.seq == 0 for found in self.breaks)
        if 0 < beginnings == self.break_count:
            return [
                f"The hash chain is broken at its beginning: {self.breaks[0].problem}, and these "
                "figures lack them. If older files were put away on purpose, `shieldkit audit "
                "verify --partial` checks the rest."
            ]
        return [
            "The hash chain is broken, so these figures cannot be trusted; `shieldkit audit "
            f"verify` says more. First, {first.problem}, at line {first.line} of {first.file}."
            for first in self.breaks[:1]
        ]

    def as_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` prints it."""
        return asdict(self)

    def __bool__(self) -> bool:
        return self.status == "intact"
