"""A controller with a shield behind it."""

from __future__ import annotations

from collections.abc import Callable
from math import nan
from typing import TYPE_CHECKING, Any

from shieldkit.decision import Decision
from shieldkit.errors import ConfigError
from shieldkit.pickling import CloudPickled
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import show

if TYPE_CHECKING:
    from shieldkit.shield import Shield


class Guard(CloudPickled):
    """A controller with a shield behind it, made by `Shield.guard`.

    Call it with an observation to get a safe action, and call `reset` when an episode starts.

    Each observation is also the outcome of the action before it, so constraints that learn from
    outcomes get them, with an unknown reward.

    Attributes:
        decision: The latest decision.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Discrete
        >>> shield = sk.Shield(Discrete(5), Discrete(2), [sk.allow(lambda o, a: o + a < 5)])
        >>> controller = shield.guard(lambda observation: 1)
        >>> controller(3), controller(4)
        (1, 0)
    """

    def __init__(self, shield: Shield, controller: Callable[..., Any]) -> None:
        if not callable(controller):
            raise ConfigError(f"a controller maps an observation to an action: {show(controller)}")
        self.shield = shield
        self.controller = controller
        self.decision: Decision | None = None

    def __call__(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the action to execute. Further arguments go to the controller."""
        if self.shield.observes:
            self.shield.observe(observation, nan, False)
        seen = trees.copy(observation)  # the controller may edit what it is given
        self.decision = self.shield.filter(seen, self.controller(observation, *args, **kwargs))
        return self.decision.action

    def reset(self) -> None:
        """Begin an episode, in the controller too if it has a `reset`."""
        self.shield.reset()
        if callable(reset := getattr(self.controller, "reset", None)):
            reset()
