"""A model file's arrays have names such as `weights.encoder.bias`, whose first word is a part."""

from __future__ import annotations

from shieldkit.spaces.trees import Array


def by_part(**parts: dict[str, Array]) -> dict[str, Array]:
    """Return the arrays of all the parts, each with its part's name before its own."""
    return {f"{part}.{name}": a for part, arrays in parts.items() for name, a in arrays.items()}


def part_of(arrays: dict[str, Array], part: str) -> dict[str, Array]:
    """Return one of the parts that `by_part` was given. One that was not given is empty."""
    prefix = f"{part}."
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}
