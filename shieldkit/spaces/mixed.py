"""`Dict`, `Tuple` and integer `Box` actions: switches, whole numbers and real numbers together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from shieldkit.errors import ConfigError, InvalidInput
from shieldkit.spaces import tensors
from shieldkit.spaces.actions import Actions
from shieldkit.spaces.box import BoxActions
from shieldkit.spaces.discrete import DiscreteActions, IntegerActions, all_chosen
from shieldkit.spaces.layout import Layout, Space, from_leaves, parts_of
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import SMALL, Array

#: Whole numbers are held in float64, which is exact up to here.
MAX_WHOLE = 2**53 - 1
#: The most levels of `Dict` and `Tuple`, and the most elements, that a mixed action may have.
MAX_DEPTH, MAX_ELEMENTS = 16, 2**16

SUPPORTED = (
    "Discrete, MultiDiscrete, MultiBinary, a Box of float32, float64 or integers, or a Dict or "
    "Tuple of these"
)

_FLOAT32_OVERFLOWS = 2.0**128 - 2.0**103
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


class _Leaf(NamedTuple):
    columns: slice
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    wide: np.dtype[Any]
    #: The validator of a part that is not a `Box`.
    choices: DiscreteActions | None
    #: Its keys, as in `['drive'][0]`.
    place: str


class MixedActions(BoxActions):
    """Actions that are one flat float64 vector of `size` elements inside a shield.

    Every method of `BoxActions` works on those vectors. `flatten` makes them from values in the
    space's own form, and `argument` and `value` lead back.

    Attributes:
        layout: Which columns each part has.
        switches: Which elements are choices, with no distance between them, [size]. They are those
            of `Discrete`, `MultiDiscrete` and `MultiBinary` parts, and of a `Box` of bools.
        combinations: In how many ways the switches can be set.
        whole: Which elements hold whole numbers, [size]: switches, and those of an integer `Box`.
        single: Which elements are executed as float32, [size].
    """

    mixed = True
    default_projector = "fewest_switches"

    def __init__(self, space: Space) -> None:
        _require_supported(space, "", 0)
        self.layout = layout = Layout(space)
        if not 0 < layout.size <= MAX_ELEMENTS:
            raise ConfigError(
                f"the action has {layout.size:,} elements, and must have from 1 to {MAX_ELEMENTS:,}"
            )
        self._leaves = [
            _leaf(part, layout.columns[path], path) for path, part in layout.leaves.items()
        ]
        self.whole: Array = ~layout.real
        self.switches: Array = layout.per_column(
            leaf.choices is not None or leaf.dtype.kind == "b" for leaf in self._leaves
        )
        self.single: Array = layout.per_column(leaf.dtype == np.float32 for leaf in self._leaves)
        low, high = layout.bounds
        reach = np.where(self.whole, MAX_WHOLE, np.inf)
        if ((low > reach) | (high < -reach) | self.switches & (np.fmax(-low, high) > reach)).any():
            raise ConfigError(f"whole numbers in an action must lie within ±{MAX_WHOLE:,}: {space}")
        low, high = np.maximum(low, -reach), np.minimum(high, reach)
        self.combinations = math.prod(int(n) for n in (high - low + 1)[self.switches])
        super().__init__(spaces.Box(low, high, dtype=np.float64))
        self.space = space
        self.precision = np.dtype(np.float32 if self.single.any() else np.float64)
        largest = np.where(self.single, float(np.finfo(np.float32).max), np.inf)
        self._floor = np.maximum(self._floor, -largest)
        self._ceiling = np.minimum(self._ceiling, largest)
        columns = self._floor, self._ceiling, self.whole, self.single
        self._elements = list(zip(*(column.tolist() for column in columns), strict=True))
        masked = [leaf for leaf in self._leaves if leaf.choices is not None]
        self.sizes = tuple(n for leaf in masked if leaf.choices for n in leaf.choices.sizes)
        self._masked = layout.per_column(leaf.choices is not None for leaf in self._leaves)
        self._offsets = np.cumsum((0, *self.sizes))[:-1] - self.low[self._masked]
        parts = parts_of(space) or {}
        self._shallow = all(len(path) == 1 for path in layout.leaves)
        self._keys = list(parts) if isinstance(space, spaces.Dict) else None

    def flatten(self, actions: Any, size: int | None, what: str) -> Array:
        flat = np.empty(self._shape_for(size))
        for leaf, part in zip(self._leaves, self._split(actions, what), strict=True):
            named = what + leaf.place
            if leaf.choices is None:
                part = numbers(part, leaf.shape if size is None else (size, *leaf.shape), named)
            elif size is None:
                part = leaf.choices.parse_one(part, named)
            else:
                part = leaf.choices.parse(part, size, named)
            block = flat[..., leaf.columns]
            block[...] = part if type(part) in (int, float) else part.reshape(block.shape)
        return flat

    def flatten_each(self, actions: Iterable[Any], what: str) -> Array:
        """As `flatten`, for single actions that are to form a batch."""
        return np.array([self.flatten(action, None, what) for action in actions])

    def map_parts(self, function: Callable[[Any, str], Any], actions: Any, what: str) -> Any:
        """Check the structure of actions, and apply `function(part, what it is)` to each leaf."""
        parts = zip(self._leaves, self._split(actions, what), strict=True)
        return self._joined([function(part, what + leaf.place) for leaf, part in parts])

    def parse_mask(self, mask: Any, size: int | None) -> Array:
        """Return per-axis bools for the discrete parts, from those or from a mask for each part."""
        lead, what = () if size is None else (size,), "the environment's action mask"
        if not isinstance(mask, Mapping | tuple):
            return numbers(mask, (*lead, sum(self.sizes)), what) > 0
        found = [np.ones((*lead, 0), bool)]
        for leaf, part in zip(self._leaves, _masks_in(mask, self.space, what), strict=True):
            if leaf.choices is not None:
                found.append(_parsed_mask(leaf.choices, part, size))
        return np.concatenate(found, axis=-1)

    def parse_metric(self, metric: Any, size: int | None) -> Array:
        """As for a `Box`. Switches have no distance, so their rows and columns do not count."""
        numeric = ~self.switches
        return np.where(
            np.outer(numeric, numeric), super().parse_metric(metric, size), np.eye(self.size)
        )

    def batch_size(self, actions: Any) -> int:
        first = self._split(actions, "the actions")[0]
        try:
            return len(first)
        except TypeError:
            what = "the actions" + self._leaves[0].place
            raise InvalidInput(f"{what} must be a batch; received {show(first)}") from None

    def settle(self, proposals: Array, masks: Array | None) -> tuple[Array, Array | None]:
        clipped = np.minimum(np.maximum(proposals, self._floor), self._ceiling)
        with np.errstate(over="ignore"):
            cast = np.where(self.single, proposals.astype(np.float32), proposals)
            actions = np.where(self.single, clipped.astype(np.float32), clipped)
        actions = np.where(self.whole, np.rint(actions) + 0.0, actions)  # and never -0.0
        if (inside := cast == actions).all() and masks is None:
            return actions, None
        excess = np.where(inside, 0.0, np.abs(proposals - actions)).max(axis=1)
        if masks is not None:
            chosen = (actions[:, self._masked] + self._offsets).astype(np.int64)
            excess += ~all_chosen(masks, chosen)
        return actions, excess

    def settle_one(self, proposal: Any, mask: Array | None) -> tuple[Any, float | None]:
        if self.size > SMALL or mask is not None:
            return Actions.settle_one(self, proposal, mask)
        # As `settle`, in plain Python, which is several times quicker for a few elements.
        action, excess = [], 0.0
        for x, (floor, ceiling, whole, single) in zip(
            proposal.tolist(), self._elements, strict=True
        ):
            clipped = floor if x < floor else ceiling if x > ceiling else x
            cast = (
                float(round(clipped))
                if whole
                else float(np.float32(clipped))
                if single
                else clipped
            )
            if cast != x and (whole or clipped != x):
                rounds_inside = (
                    single and abs(x) < _FLOAT32_OVERFLOWS and float(np.float32(x)) == cast
                )
                excess = excess if rounds_inside else max(excess, abs(x - cast))
            action.append(cast)
        return np.array(action), excess or None

    def argument(self, actions: Array) -> Any:
        return self._batch(actions, lambda leaf, block: _cast(block, leaf.wide))

    def argument_one(self, action: Any) -> Any:
        return self._one(action, lambda leaf, block: _cast(block, leaf.wide))

    def value(self, actions: Array) -> Any:
        return self._batch(actions, lambda leaf, block: _cast(block, leaf.dtype))

    def value_one(self, action: Any) -> Any:
        if action is None:
            return None
        return self._one(action, lambda leaf, block: _cast(block, leaf.dtype))

    def _batch(self, actions: Array, cast: Callable[[_Leaf, Array], Array]) -> Any:
        size = len(actions)
        return self._joined(
            [
                cast(leaf, actions[:, leaf.columns]).reshape(size, *leaf.shape)
                for leaf in self._leaves
            ]
        )

    def _one(self, action: Array, cast: Callable[[_Leaf, Array], Array]) -> Any:
        parts: list[Any] = []
        for leaf in self._leaves:
            if type(leaf.choices) is IntegerActions:
                choice = action.item(leaf.columns.start)
                parts.append(int(choice) if choice.is_integer() else choice)
            else:
                parts.append(cast(leaf, action[leaf.columns]).reshape(leaf.shape))
        return self._joined(parts)

    def _joined(self, parts: list[Any]) -> Any:
        if not self._shallow:
            return from_leaves(self.space, iter(parts))
        return tuple(parts) if self._keys is None else dict(zip(self._keys, parts, strict=True))

    def _split(self, actions: Any, what: str) -> list[Any]:
        if self._shallow and type(actions) is dict and list(actions) == self._keys:
            return list(actions.values())
        return list(_leaves_in(actions, self.space, what))


def _cast(block: Array, dtype: np.dtype[Any]) -> Array:
    """Return a copy in this dtype, or in float64 if that would change it, as it may a proposal."""
    if dtype is _FLOAT64:
        return block.copy()
    if block.size == 1 and dtype.kind == "f" and -1e38 < (x := block.item()) < 1e38:
        cast = block.astype(dtype)  # the usual case, without the cost of silencing NumPy
        return cast if cast.item() == x else block.copy()
    with np.errstate(all="ignore"):
        cast = block.astype(dtype)
    return cast if (cast == block).all() else block.copy()


def _leaf(space: Space, columns: slice, path: tuple[Any, ...]) -> _Leaf:
    choices: DiscreteActions | None = None
    if isinstance(space, spaces.Discrete):
        choices = IntegerActions(space)
    elif isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        choices = DiscreteActions(space)
    dtype, place = np.dtype(space.dtype), "".join(f"[{key!r}]" for key in path)
    wide = _FLOAT64 if dtype.kind == "f" else _INT64
    return _Leaf(columns, space.shape or (), dtype, wide, choices, place)


def _leaves_in(value: Any, space: Space, what: str) -> Iterator[Any]:
    """Yield the leaves of one action or of a batch, or raise if its structure is another."""
    if (parts := parts_of(space)) is None:
        yield value
        return
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != parts.keys():
            got = f"keys {list(value)}" if isinstance(value, Mapping) else show(value)
            raise InvalidInput(f"{what} must be a dict with keys {list(parts)}; received {got}")
    elif not isinstance(value, tuple | list) or len(value) != len(parts):
        got = (
            "an array" if isinstance(value, np.ndarray) or tensors.is_tensor(value) else show(value)
        )
        raise InvalidInput(f"{what} must be a tuple of {len(parts)} parts; received {got}")
    for key, part in parts.items():
        yield from _leaves_in(value[key], part, f"{what}[{key!r}]")


def _masks_in(mask: Any, space: Space, what: str) -> Iterator[Any]:
    """Yield each leaf's mask. A part whose mask is None, or is left out of a dict, is free."""
    if (parts := parts_of(space)) is None:
        yield mask
        return
    if isinstance(mask, np.ndarray) and mask.dtype.hasobject:  # a tuple or None for each row
        each = [(None,) * len(parts) if row is None else row for row in mask]
        mask = tuple(np.fromiter(column, object) for column in zip(*each, strict=False))
    if mask is None or (isinstance(space, spaces.Dict) and isinstance(mask, Mapping)):
        # A vector environment's infos have a `_key` beside each key.
        known = {*parts, *(f"_{key}" for key in parts)}
        if unknown := [key for key in mask or () if key not in known]:
            raise InvalidInput(f"{what} has the keys {unknown}, and the action has {list(parts)}")
        mask = {key: (mask or {}).get(key) for key in parts}
    elif isinstance(space, spaces.Dict) or not isinstance(mask, tuple) or len(mask) != len(parts):
        raise InvalidInput(f"{what} must have a mask, or None, for each part of {space}")
    for key, part in parts.items():
        yield from _masks_in(mask[key], part, f"{what}[{key!r}]")


def _parsed_mask(choices: DiscreteActions, mask: Any, size: int | None) -> Array:
    if mask is None:
        return np.ones((*(() if size is None else (size,)), sum(choices.sizes)), bool)
    if size is not None and isinstance(mask, np.ndarray) and mask.dtype.hasobject:
        mask = np.array([_parsed_mask(choices, row, None) for row in mask])
    return choices.parse_mask(mask, size)


def _require_supported(space: Any, place: str, depth: int) -> None:
    if (parts := parts_of(space)) is not None:
        if depth == MAX_DEPTH:
            raise ConfigError(f"the action space nests more than {MAX_DEPTH} levels deep")
        if not parts:
            raise ConfigError(f"the action space{place} has no parts; leave it out")
        for key, part in parts.items():
            _require_supported(part, f"{place}[{key!r}]", depth + 1)
    elif not isinstance(
        space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ) and not (
        isinstance(space, spaces.Box)
        and (space.dtype in (np.float32, np.float64) or np.dtype(space.dtype).kind in "iub")
    ):
        raise ConfigError(f"the action space{place} must be {SUPPORTED}; received {space}")
    elif not math.prod(space.shape or ()):
        raise ConfigError(f"the action space{place} has no elements; leave it out")
