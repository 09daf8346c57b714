"""The time that a decision has left, which any search can ask about."""

from __future__ import annotations

from contextvars import ContextVar
from time import perf_counter

# What is left for the work that follows a search: at least this many seconds, or this share of a
# short deadline, and more where the search's own steps show that the constraints are slow.
_RESERVE, _SHARE, _STEPS = 0.0004, 0.4, 1.5


class Countdown:
    """One call's time. A search is stopped while another step and a verification would still fit.

    Attributes:
        cut: Whether a search has been told to stop.
        logged: How many of the call's decisions the log has marked as late.
    """

    __slots__ = ("_asked", "_end", "_longest", "_reserve", "cut", "logged")

    def __init__(self, seconds: float) -> None:
        self._asked = perf_counter()
        self._end = self._asked + seconds
        self._longest = 0.0  # between two questions
        self._reserve = min(_RESERVE, _SHARE * seconds)
        self.cut, self.logged = False, 0

    def left(self) -> float:
        return self._end - perf_counter()

    def is_late(self) -> bool:
        return self.cut or perf_counter() > self._end

    def is_up(self) -> bool:
        if not self.cut:
            now = perf_counter()
            self._longest, self._asked = max(self._longest, now - self._asked), now
            self.cut = now + self._longest + max(self._reserve, _STEPS * self._longest) > self._end
        return self.cut


#: The countdown of the decision that is being made, if its shield has a deadline.
COUNTDOWN: ContextVar[Countdown | None] = ContextVar("shieldkit_countdown", default=None)


def time_is_up() -> bool:
    """Return whether a search must stop now, and offer the best that it has.

    Ask before each further step, and only if there is one to take: once the answer is True it stays
    so, and the decision counts as late. It is always False where the shield has no `deadline`.
    """
    return (countdown := COUNTDOWN.get()) is not None and countdown.is_up()


def was_cut() -> bool:
    """Return whether `time_is_up` has said so in this decision. Asking this changes nothing."""
    return (countdown := COUNTDOWN.get()) is not None and countdown.cut
