"""What the kernel needs from an action space, whether it is discrete or continuous."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit.errors import InvalidInput
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array, is_finite


class Actions:  # not an ABC, which would slow every isinstance
    """An action space. Methods that end in `_one` take a single action, the others a batch.

    Inside a shield an action is one array. Only for `MixedActions` does that differ from the
    space's own form, which users, constraints, scorers and the log see.
    """

    #: Whether the two forms differ.
    mixed = False
    #: The name under which the space's own limit is reported, beside the constraints.
    limit: str
    #: The name of the projector to use when none is given.
    default_projector: str
    #: The number of choices on each axis that an environment's mask covers.
    sizes: tuple[int, ...] = ()
    #: Constraints receive actions in this dtype.
    argument_dtype: Any
    low: Array
    high: Array

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        self.shape: tuple[int, ...] = space.shape or ()
        self.dtype = np.dtype(space.dtype)

    @abstractmethod
    def parse(self, actions: Any, size: int | None, what: str) -> Array:
        """Validate `size` actions (None: one) and copy them. NaN and infinity are let through."""

    def parse_one(self, action: Any, what: str) -> Any:
        return self.parse(action, None, what)

    def flatten(self, actions: Any, size: int | None, what: str) -> Array:
        """As `parse`, for actions in the space's own form."""
        return self.parse(actions, size, what)

    def batch_size(self, actions: Any) -> int:
        """Return how many rows a batch in the space's own form has."""
        try:
            return len(actions)
        except TypeError:
            raise InvalidInput(f"the actions must be a batch; received {show(actions)}") from None

    @abstractmethod
    def settle(self, proposals: Array, masks: Array | None) -> tuple[Array, Array | None]:
        """Return finite proposals as members of the space, and the costs of the space's limit.

        The costs are None where the limit is known to hold.
        """

    def settle_one(self, proposal: Any, mask: Array | None) -> tuple[Any, float | None]:
        """As `settle`, for one finite proposal."""
        actions, costs = self.settle(proposal[None], None if mask is None else mask[None])
        return actions[0, ...], None if costs is None else costs.item()

    def argument(self, actions: Array) -> Any:
        """Return a private copy of a batch, in the space's own form, to hand to a component."""
        return actions.astype(self.argument_dtype)

    def argument_one(self, action: Any) -> Any:
        """Return a private copy of a settled action, to hand to a constraint."""
        return action.astype(self.argument_dtype)

    def value(self, actions: Array) -> Any:
        """Return a batch in the space's own form and dtypes. It may share memory."""
        return actions

    def value_one(self, action: Any) -> Any:
        """As `value`, for one action or None."""
        return action

    def parse_values(self, values: Any, size: int | None) -> Array:
        raise InvalidInput(f"values= ranks discrete actions, but the space is {self.space}")

    def parse_mask(self, mask: Any, size: int | None) -> Array:
        raise InvalidInput(f"mask= applies to discrete actions, but the space is {self.space}")

    def parse_metric(self, metric: Any, size: int | None) -> Array:
        raise InvalidInput(f"metric= applies to Box actions, but the space is {self.space}")

    def members(self, actions: Any, size: int | None, what: str) -> Array:
        """As `flatten`, but cast, and raise unless all are finite and in the space."""
        parsed = self.flatten(actions, size, what).reshape(-1, *self.shape)
        if is_finite(parsed):
            settled, excess = self.settle(parsed, None)
            if excess is None:
                return settled.reshape(self._shape_for(size))
        raise InvalidInput(f"{what} must be in {self.space}; received {show(actions)}")

    def neutral(self) -> Array:
        """Return the action nearest to zero."""
        nearest = np.clip(np.zeros_like(self.low), self.low, self.high)
        return np.asarray(nearest, self.dtype).reshape(self.shape)

    def _shape_for(self, size: int | None) -> tuple[int, ...]:
        return self.shape if size is None else (size, *self.shape)
