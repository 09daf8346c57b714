"""Testing a shield against an environment before it is deployed."""

from shieldkit.checking.counterexample import Counterexample
from shieldkit.checking.episodes import Episode, Trouble
from shieldkit.checking.procedure import check
from shieldkit.checking.report import Finding, Report, Run

__all__ = ["Counterexample", "Episode", "Finding", "Report", "Run", "Trouble", "check"]
